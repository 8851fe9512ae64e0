"""`--best-metric`, and each task's cadence. The tasks are scripted, so that the test decides which step is best."""

import os
import signal
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

import clipmill
from clipmill.checkpoint.store import CheckpointStore
from clipmill.errors import InputError
from clipmill.extending import RECIPES
from clipmill.hooks.evaluation import EvaluationHook
from clipmill.models.weights import digest_of

SCORES = [0.1, 0.2, 0.5, 0.3, 0.5, 0.7, float("nan"), 0.6, 0.4]
OFTEN = {"eval_every_steps": 1, "keep_checkpoints": 1}


@dataclass
class Scripted:
    metric_names: list
    epochs_between: int
    now: dict

    def describe(self):
        return "a script"

    def evaluator(self, *_):
        return lambda _: dict.fromkeys(self.metric_names, SCORES[self.now["step"]])


def script(patch, **recipe):
    now, evaluate = {}, EvaluationHook._evaluate_if_due
    tasks = [Scripted(["top1"], 2, now), Scripted(["val_loss"], 3, now)]
    patch.setattr(EvaluationHook, "_evaluate_if_due", lambda self, s: (now.update(step=s.step), evaluate(self, s)))
    patch.setitem(RECIPES, "contrastive", replace(RECIPES["contrastive"], open_evaluations=lambda *_: tasks, **recipe))


def script_in_a_job(die_at_link=None):
    script(patch := pytest.MonkeyPatch())
    link = CheckpointStore.make_best

    def dying_link(self, step, *others):
        if step == die_at_link:
            os.kill(os.getpid(), signal.SIGKILL)
        link(self, step, *others)

    patch.setattr(CheckpointStore, "make_best", dying_link)


@pytest.fixture(autouse=True)
def _scripted(monkeypatch):
    script(monkeypatch)


def best_step(runs, name="run"):
    return torch.load(runs.checkpoints(name) / "best.pt", weights_only=True)["step"]


def test_each_task_has_its_cadence_and_a_loss_is_no_percentage(runs, logged):
    runs.train(train_num_samples=12, max_steps=7)
    assert list(runs.series(key="eval/top1")) == [0, 2, 4, 6, 7]
    assert list(runs.series(key="eval/val_loss")) == [0, 3, 6, 7]
    assert "evaluation at step 7:  top1 60.0%  val_loss 0.6" in logged
    assert not (runs.checkpoints() / "best.pt").exists()
    assert runs.latest()["run"]["start_digest"] is None


def test_the_best_outlives_pruning_stops_and_a_launch_without_the_flag(runs):
    runs.train(best_metric="eval/top1", stop_after_step=4, **OFTEN)
    assert (best_step(runs), runs.saved_steps()) == (2, [2, 4])
    runs.train(best_metric="top1", stop_after_step=5, **OFTEN)  # which leaves the evaluation to the next launch
    assert (best_step(runs), runs.saved_steps()) == (2, [2, 5])
    runs.train(best_metric="top1", stop_after_step=7, **OFTEN)
    assert (best_step(runs), runs.saved_steps()) == (5, [5, 7])
    runs.train(**OFTEN)
    assert (best_step(runs), runs.saved_steps()) == (5, [5, 8])
    runs.train("plain")
    runs.assert_same_bits("run", "plain")


def test_a_step_back_forgets_a_later_best(runs):
    options = {"best_metric": "top1", "eval_every_steps": 1, "save_every_steps": 1, "keep_checkpoints": 0}
    runs.train(**options)
    assert best_step(runs) == 5
    runs.train(resume=str(runs.checkpoints() / "step_3.pt"), stop_after_step=4, **options)
    assert best_step(runs) == 2


def test_a_fine_tune_may_be_best_at_its_start_and_a_recipe_may_choose_the_metric(runs, monkeypatch):
    first = runs.train("first", max_steps=1).checkpoint
    script(monkeypatch, best_metric="val_loss")
    runs.train(pretrained=str(first), stop_after_step=2, **OFTEN)
    runs.train(pretrained=str(first), **OFTEN)
    assert (best_step(runs), runs.saved_steps()) == (0, [0, 8])
    start = digest_of(clipmill.load(first).model)
    assert digest_of(clipmill.load(runs.checkpoints() / "best.pt").model) == start
    assert runs.latest()["run"]["start_digest"] == start


@pytest.mark.slow
def test_a_kill_between_the_save_and_the_link_under_fsdp(runs):
    options = {"best_metric": "top1", "fsdp": True, **OFTEN}
    assert runs.start(before=partial(script_in_a_job, 5), **options).wait() == [-signal.SIGKILL]
    assert (best_step(runs), runs.saved_steps()) == (2, [2, 5])
    runs.finish(ranks=2, before=script_in_a_job, **options)
    assert (best_step(runs), runs.saved_steps()) == (5, [5, 8])
    assert os.readlink(runs.checkpoints() / "best.pt") == "step_5.pt/weights.pt"


@pytest.mark.parametrize("flag", ["output_dir", "remote_sync"])
@pytest.mark.slow
def test_in_a_bucket(runs, bucket, flag):
    options = {flag: bucket.url, "best_metric": "top1", **OFTEN}
    runs.train(stop_after_step=4, **options)
    runs.train(**options)
    assert bucket.keys("run/checkpoints/") == ["best.pt", "epoch_latest.pt", "step_5.pt", "step_8.pt"]
    assert bucket.get("run/checkpoints/best.pt") == bucket.get("run/checkpoints/step_5.pt")


@pytest.mark.parametrize(
    ("name", "said"), [("top", r"Did you mean top1\? These are:\n  top1\n  val_loss$"), ("ema_top1", "--ema-decay")]
)
def test_an_unknown_metric_is_refused_before_step_1(runs, name, said):
    with pytest.raises(InputError, match=said):
        runs.train(best_metric=name)
    assert not runs.lines()
