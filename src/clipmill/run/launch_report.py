"""What a launch leaves for people to look at. Nothing here can fail a run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from clipmill.distributed import World
from clipmill.errors import first_line
from clipmill.hooks.loggers import LogMetrics
from clipmill.interruption import interruptible
from clipmill.recipes.recipe import Trained
from clipmill.report.gallery import write_gallery
from clipmill.report.history import read_history
from clipmill.report.launches import Outcome, note_beginning, note_end
from clipmill.report.page import REPORT, draw_page
from clipmill.run.build import BuiltRun, device_name
from clipmill.run.plan import RunPlan
from clipmill.run.workspace import Workspace
from clipmill.storage.files import publish_text
from clipmill.terminal import log


@dataclass
class Ending:
    stop_reason: str | None = None


@contextmanager
def reported_launch(
    plan: RunPlan, step: Callable[[], int], workspace: Workspace | None, world: World
) -> Iterator[Ending]:
    """Record the launch, and draw the report however it ends, but for a second Ctrl-C."""
    ending, began = Ending(), time.monotonic()
    if workspace is None:
        yield ending
        return

    def conclude(outcome: Outcome, reason: str) -> None:
        with _optional("the record of this job's start and end"):
            note_end(workspace.path, step(), time.monotonic() - began, outcome, reason)
        leave_report(plan, workspace.path)

    with _optional("the record of this job's start and end"):
        note_beginning(workspace.path, step(), plan.schedule.total_steps, world.size, device_name(world))
    try:
        yield ending
    except Exception as error:
        conclude("failed", first_line(error))
        raise
    conclude("stopped" if ending.stop_reason else "finished", ending.stop_reason or "")


def leave_report(plan: RunPlan, folder: Path) -> None:
    with _optional(REPORT):
        publish_text(folder / REPORT, draw_page([read_history(folder, str(plan.config.name))]))


def leave_gallery(
    plan: RunPlan, parts: BuiltRun, workspace: Workspace | None, world: World, record: LogMetrics
) -> None:
    """Every rank calls this, after each evaluation and once the last step is over."""
    recipe, step = plan.recipe, parts.state.step
    is_last, is_tracked = step == plan.schedule.total_steps, recipe.illustrates_evaluations and plan.config.report_to
    if recipe.illustrate is None or not (is_last or is_tracked):
        return
    model = parts.evaluated_model({})
    was_training = model.training
    if workspace:
        with _optional("the report's images"), torch.no_grad():
            batch_size = plan.split.largest_micro_batch
            trained = Trained(
                plan.config, parts.built, model.eval(), world.device, batch_size, plan.data, plan.evaluations
            )
            gallery = interruptible(partial(recipe.illustrate, trained))
            if gallery and is_last:
                write_gallery(workspace.path, gallery, step)
            if gallery and is_tracked:
                record(step, {"eval/pictures": gallery})
        model.train(was_training)


@contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(f"Could not write {what} ({type(error).__name__}: {first_line(error)}). The run is not affected.")
