"""Dividing a run's data, and looking at it before the first step."""

from collections.abc import Iterator, Sequence
from functools import partial

from clipmill.checkpoint.contents import Checkpoint
from clipmill.data.training_data import TrainingData
from clipmill.errors import InputError, listing
from clipmill.evaluation.task import RunEvaluation
from clipmill.options.common import CommonOptions
from clipmill.options.groups import group_key_of
from clipmill.recipes.recipe import Evaluation, Recipe
from clipmill.sources.overlap import find_overlap
from clipmill.sources.records import Record, Team
from clipmill.sources.spot_check import spot_check, within_budget
from clipmill.terminal import log

# A bucket charges for each request, so a short run must not spend many of them on a survey.
_SAMPLES_FOR_A_REMOTE_READ = 64
_FEWEST_REMOTE_READS = 16


def open_split_data(config: CommonOptions, recipe: Recipe, team: Team) -> tuple[TrainingData, list[Evaluation]]:
    """What the run trains on, and the evaluation of what `--val-fraction` holds out."""
    if not config.val_fraction:
        return recipe.open_data(config, team), []
    if not recipe.hold_out:
        raise InputError(f"--val-fraction does not apply to --recipe {config.recipe}. Give --val-data instead.")
    data, evaluation = recipe.hold_out(config, recipe.open_data(config, team), team)
    return data, [evaluation]


def survey_data(
    config: CommonOptions,
    recipe: Recipe,
    data: TrainingData,
    evaluations: Sequence[Evaluation],
    resumed: Checkpoint | None,
    total_samples: int,
) -> dict[str, str]:
    """Lines for the summary. This reads samples, so a resumed run repeats it only where the answer may differ."""
    before = resumed.facts.config if resumed else None
    if before and (before.get("val_data"), before.get("group_key")) == (config.val_data, group_key_of(config)):
        return {}
    if not config.val_fraction:
        _warn_of_overlap(data, evaluations)
    return recipe.survey(config, partial(_some_records, data, total_samples)) if recipe.survey else {}


def _some_records(data: TrainingData, total_samples: int) -> Iterator[Record]:
    if data.streams:  # only the beginning is within reach
        return within_budget(data.streams[0].records_in(data.streams[0].shards[0]))
    most = max(_FEWEST_REMOTE_READS, total_samples // _SAMPLES_FOR_A_REMOTE_READ) if data.is_remote else None
    return spot_check(data.source, most=most)


def _warn_of_overlap(data: TrainingData, evaluations: Sequence[Evaluation]) -> None:
    for task in (evaluation.task for evaluation in evaluations if isinstance(evaluation, RunEvaluation)):
        if task.validation_samples is None:
            continue
        checked, shared = find_overlap(data.source, task.validation_samples)
        if shared:
            log.warning(
                f"Of {checked:,} validation samples of {task.name} that were checked, at least {len(shared):,} are "
                "also in the training data, so the scores will be too high. Remove them from one side, or use "
                f"--val-fraction in place of --val-data:{listing(shared, 3)}"
            )
