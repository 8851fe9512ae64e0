import json
import shutil
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

import clipmill
from clipmill.errors import InputError
from clipmill.seeds import derive_seed
from tests.support.proxy import running

THREAD = "clipmill.hooks.logger_thread"


class FakeWandb(types.ModuleType):
    """The module and its run. `faults` holds what a function of that name does first."""

    class Error(Exception):
        pass

    class UsageError(Error):
        pass

    def __init__(self):
        super().__init__("wandb")
        self.__spec__, self.errors = sys.__spec__, self
        self.faults, self.ids, self.steps = {}, [], []
        self.was_torn_down = threading.Event()

    def init(self, id, **_):
        self.faults.get("init", int)()
        self.ids.append(id)
        return self

    def log(self, values):
        self.faults.get("log", int)()
        self.steps.append(values["step"])

    def finish(self, exit_code=None):
        self.faults.get("finish", int)()

    def define_metric(self, *_, **__):
        pass

    def teardown(self, exit_code):
        self.was_torn_down.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.finish()


@pytest.fixture
def wandb(monkeypatch, runs):
    monkeypatch.setitem(sys.modules, "wandb", fake := FakeWandb())
    runs.options |= {"report_to": "wandb", "max_steps": 2, "global_batch_size": 2}
    return fake


def failing(kind):
    def fail(*_, **__):
        raise kind("it is down")

    return fail


@pytest.mark.timeout(30)
@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs"])
@pytest.mark.parametrize("function", ["init", "log", "finish"])
def test_the_run_goes_on_without_wandb(runs, wandb, monkeypatch, logged, function, hangs):
    monkeypatch.setattr(f"{THREAD}.PATIENCE_SECONDS", 0.2 if hangs else 30)
    wandb.faults[function] = threading.Event().wait if hangs else failing(wandb.Error)
    assert runs.train().finished
    assert list(runs.series()) == [1, 2]
    assert any(line.startswith("wandb has not" if hangs else "wandb") and "not affected" in line for line in logged)
    if hangs:  # or wandb would wait at exit
        assert wandb.was_torn_down.wait(10)


def test_wandb_gets_the_earlier_steps_once_it_is_back(runs, wandb, monkeypatch):
    monkeypatch.setattr(f"{THREAD}.FIRST_RETRY_SECONDS", 0.01)
    wandb.faults["init"] = failing(wandb.Error)
    has_logged = threading.Event()
    wandb.faults["log"] = has_logged.set
    runs.options["name"] = "run"
    clipmill.train(runs.options, on_save=lambda _: (wandb.faults.pop("init", None), has_logged.wait(60)))
    assert wandb.steps == [1, 2]


def test_wrong_wandb_settings_stop_a_new_run_but_not_one_that_has_begun(runs, wandb):
    runs.train("begun", stop_after_step=1)
    wandb.faults["init"] = failing(wandb.UsageError)
    with pytest.raises(InputError, match="Log in"):
        runs.train("new")
    assert runs.train("begun").finished


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_the_run_goes_on_without_tensorboard(runs, monkeypatch, logged, method):
    monkeypatch.setattr(SummaryWriter, method, failing(OSError))
    assert runs.train(report_to="tensorboard", max_steps=2, global_batch_size=2).finished
    assert sum("TensorBoard" in line and "it is down" in line for line in logged) == 1


@pytest.mark.slow
def test_the_wandb_id_lasts_as_long_as_the_run_in_a_bucket(runs, wandb, bucket):
    runs.train(output_dir=bucket.url, stop_after_step=1)
    runs.train(output_dir=bucket.url)
    list(map(bucket.delete, bucket.keys()))
    runs.train(output_dir=bucket.url)
    first, resumed, restarted = wandb.ids
    assert resumed == first
    assert restarted != first


def test_a_run_of_the_first_release_keeps_its_wandb_id_and_a_copy_gets_another(runs, wandb):
    folder = runs.train(stop_after_step=1, max_steps=3).folder
    (folder / "wandb.json").unlink(missing_ok=True)  # as that release left it
    runs.train(stop_after_step=2, max_steps=3, report_to="none")
    shutil.copytree(folder, folder.with_name("copy"), symlinks=True)
    runs.train(max_steps=3)
    runs.train("copy", max_steps=3)
    assert wandb.ids[1] == f"{derive_seed(str(folder)):x}"
    assert wandb.ids[2] != wandb.ids[1]


def test_a_run_of_the_first_release_keeps_its_wandb_id_after_a_launch_without_wandb(runs, wandb):
    folder = runs.train(stop_after_step=1, report_to="none").folder
    (folder / "wandb").mkdir()  # from an earlier launch
    runs.train()
    assert wandb.ids == [f"{derive_seed(str(folder)):x}"]


def test_a_stored_wandb_id_is_used(runs, wandb):
    stored = Path(__file__).parents[1] / "stored" / "wandb-1.json"
    (runs.output_dir / "run").mkdir(parents=True)
    shutil.copy(stored, runs.output_dir / "run" / "wandb.json")
    runs.train()
    assert wandb.ids == [json.loads(stored.read_text())["id"]]


class Down(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response_only(503)
        self.end_headers()

    do_GET = do_POST


@pytest.mark.slow
def test_a_run_finishes_while_the_server_of_a_real_wandb_is_down(runs, monkeypatch, tmp_path):
    with running(ThreadingHTTPServer(("127.0.0.1", 0), Down)) as endpoint:
        settings = {"MODE": "online", "BASE_URL": endpoint, "API_KEY": "0" * 40, "X_DISABLE_MACHINE_INFO": "true"}
        for name, value in (settings | {"INIT_TIMEOUT": "1"}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("HOME", str(tmp_path))
        job = runs.finish(report_to="wandb", max_steps=2)
    assert "Training is not affected" in job.stderr
    assert list(runs.series()) == [1, 2]
