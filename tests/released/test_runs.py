"""The runs that 0.1.0 left half-finished go on as they would have, and programs written for it train as they did.

Never regenerate the runs, and never edit or reformat programs/.
"""

import json
import shutil
from pathlib import Path

import pytest

import clipmill
from tests.released import observing
from tests.support.processes import Job
from tests.support.runs import command

STORED = Path(__file__).parents[1] / "stored" / "release-0.1.0"
RUNS = json.loads((STORED / "expected.json").read_text())
STORED_STEP, LAST_STEP = 2, 5


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    """The runs' paths begin with /proc/self/cwd."""
    shutil.copytree(STORED, tmp_path / "copy", ignore=lambda folder, _: ["runs"] * (folder == str(STORED)))
    shutil.copytree(Path(__file__).parent / "programs", tmp_path / "copy", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "copy")


def copy_of(name):
    return Path(shutil.copytree(STORED / RUNS[name]["folder"], RUNS[name]["folder"], symlinks=True))


def assert_has_the_released_metrics(name):
    expected, now = RUNS[name]["metrics"], observing.metrics_of(RUNS[name]["folder"])
    assert {key: now.get(key) for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)


def assert_went_on(name):
    folder = RUNS[name]["folder"]
    before, after = ((root / folder / "metrics.jsonl").read_text() for root in (STORED, Path()))
    assert after.startswith(before), "the first steps were taken again"  # a line has timings, so none comes twice
    steps = [line["step"] for line in map(json.loads, after.removeprefix(before).splitlines()) if "loss" in line]
    assert steps == list(range(STORED_STEP + 1, LAST_STEP + 1))
    assert_has_the_released_metrics(name)
    # No loss shows the last update, or the moving average.
    last = observing.features_of(folder, ema="--ema-decay" in RUNS[name]["words"], allow_import=RUNS[name]["imports"])
    assert last == pytest.approx(RUNS[name]["last features"], abs=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_goes_on(name, logged):
    """It has no --name, so it must also find the run."""
    copy_of(name)
    observing.output_of(*RUNS[name]["words"])
    assert_went_on(name)
    assert [message for message in logged if "changed options" in message] == []


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_its_own_options(name, logged):
    observing.output_of("train", "--config", copy_of(name) / "config.yaml")
    assert_went_on(name)
    assert [message for message in logged if "changed options" in message] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp", "clip"])
def test_a_run_goes_on_over_two_ranks(name):
    copy_of(name)
    job = Job(command, RUNS[name]["words"], ranks=2)
    assert job.wait() == [0, 0], job.stderr
    assert_went_on(name)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_loads_and_lists_its_samples(name):
    run, expected = copy_of(name), RUNS[name]
    features = observing.features_of(run, allow_import=expected["imports"])
    assert features == pytest.approx(expected["features"], abs=1e-4)
    if "averaged features" in expected:
        assert observing.features_of(run, ema=True) == pytest.approx(expected["averaged features"], abs=1e-4)
    assert observing.samples_of(run, LAST_STEP, expected["imports"]) == expected["samples"]


def test_the_runs_are_drawn_in_a_report():
    runs = list(map(copy_of, RUNS))
    observing.output_of("report", *runs, "-o", "all.html")
    page = Path("all.html").read_text()
    assert [run.name for run in runs if run.name not in page] == []


def test_the_shards_verify():
    assert json.loads(observing.output_of("inspect", "shards", "--strict", "--json", "-j", 0))["decoded"] == 14


@pytest.mark.parametrize("name", [name for name in RUNS if name.startswith("program-")])
def test_a_program_trains_from_the_start(name):
    observing.output_of(*RUNS[name]["words"])
    assert_has_the_released_metrics(name)
    for file, seen in RUNS[name]["files"].items():
        assert json.loads(Path(RUNS[name]["folder"], file).read_text()) == seen


def test_a_program_resumes_a_run_from_python():
    run, saved = copy_of("supcon"), []
    options = observing.printed_options(*RUNS["supcon"]["words"][1:]) | {"name": run.name}
    result = clipmill.train(clipmill.TrainConfig(**options), on_save=saved.append)
    assert_went_on("supcon")
    assert (result.step, result.total_steps, result.finished) == (LAST_STEP, LAST_STEP, True)
    assert result.folder.samefile(run)
    assert saved == [result.checkpoint]
    assert clipmill.load(result.checkpoint).dense().stride == 4
