"""Scoring a resumed run's checkpoints again, when its best one was chosen by another definition of a hit."""

from clipmill.checkpoint.discovery import open_named
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.evaluation.task import RunEvaluation
from clipmill.run.build import BuiltRun
from clipmill.run.plan import RunPlan
from clipmill.run.workspace import Workspace
from clipmill.scores import AVERAGED, PREFIX
from clipmill.storage.urls import Place
from clipmill.terminal import log

_RIGHT_ANSWERS = "right_answers"


def best_definition(plan: RunPlan) -> dict[str, str]:
    """For a checkpoint to keep among its facts about the data."""
    evaluation = _deciding(plan)
    return {_RIGHT_ANSWERS: evaluation.task.right_answers} if evaluation and evaluation.task.right_answers else {}


def rescore_checkpoints(plan: RunPlan, parts: BuiltRun, workspace: Workspace | None, world: World) -> None:
    """Every rank calls this. It changes only `metrics.jsonl`, by which `best.pt` is chosen."""
    evaluation, definition = _deciding(plan), best_definition(plan).get(_RIGHT_ANSWERS)
    if (
        not (plan.checkpoint and evaluation and definition)
        or plan.checkpoint.facts.data.get(_RIGHT_ANSWERS) == definition
    ):
        return
    if not (candidates := world.on_main(lambda: _candidates(plan, workspace) if workspace else {})):
        return
    log.info(f"note: {definition} now counts as a hit, so {len(candidates)} checkpoint(s) are scored again.")
    state, evaluate = parts.state, evaluation.evaluator(parts.built, world, plan.split.largest_micro_batch)
    for step, path in candidates.items():
        try:
            checkpoint = open_named(path, world)
        except InputError as error:
            log.warning(f"Step {step:,} keeps its earlier scores. {error}")
            continue
        if checkpoint is None:
            continue
        checkpoint.restore(state)
        with world.timed(f"evaluating step {step:,} again"):
            scores = evaluate(parts.evaluated_model({}))
            if state.ema:
                averaged = evaluate(parts.evaluated_model(state.ema.weights))
                scores |= {AVERAGED + name: score for name, score in averaged.items()}
        world.gather(None)  # every rank has read the checkpoint
        checkpoint.local.release()
        if workspace:
            workspace.metrics.amend(step, {PREFIX + name: score for name, score in scores.items()})
    plan.checkpoint.restore(state, plan.change)
    world.gather(None)


def _deciding(plan: RunPlan) -> RunEvaluation | None:
    metric = (plan.best_metric or "").removeprefix(AVERAGED)
    return next(
        (each for each in plan.evaluations if isinstance(each, RunEvaluation) and metric in each.metric_names), None
    )


def _candidates(plan: RunPlan, workspace: Workspace) -> dict[int, Place]:
    """The checkpoints that are still there, of steps that were scored."""
    saved = {step: store.path_of(step) for store in reversed(workspace.stores) for step in store.steps()}
    lines = (line for line in workspace.metrics.entries() if f"{PREFIX}{plan.best_metric}" in line)
    steps = [line["step"] for line in lines if plan.course.number_at(line["step"]) == plan.number]  # of this model
    return {step: saved[step] for step in steps if step in saved}
