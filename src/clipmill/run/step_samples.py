"""Recomputing which samples a step of a run was given."""

from collections.abc import Sequence

from clipmill.checkpoint.discovery import ALONE, open_newest
from clipmill.config.course import read_course
from clipmill.config.layers import merge_layers
from clipmill.config.naflex import batch_sizes_of, naflex_schedule
from clipmill.config.resolve import resolve
from clipmill.config.scales import with_scale
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Json
from clipmill.data.continued_sampler import continued_sampler
from clipmill.data.loader import read_rows
from clipmill.data.ramp import weakened
from clipmill.data.views import seed_of_visit
from clipmill.errors import InputError
from clipmill.options.base import RawOptions
from clipmill.options.import_paths import DATASET, is_import_path, permitted
from clipmill.options.yaml_files import read_options
from clipmill.recipes.lookup import find_recipe
from clipmill.run.course import augmentation_ramp, plain_course
from clipmill.run.folder import RunFolder
from clipmill.run.resume import describe_data_change
from clipmill.run.run_data import open_split_data
from clipmill.sources.records import Alone, Record
from clipmill.storage.files import on_disk
from clipmill.storage.urls import Place

_ROWS_AT_ONCE = 256


def list_samples(run: Place, step: int, overrides: RawOptions, allowed: Sequence[str] = ()) -> list[Json]:
    """One entry for each row of the global batch. Steps count from 1, as in `metrics.jsonl`."""
    folder = RunFolder(run)
    if not folder.config.is_file():
        raise InputError(f"{run} has no config.yaml. Give a run folder: <output-dir>/<name>.")
    course = read_course(run)
    if course and course.parent and step <= course.parent.step:
        raise InputError(
            f"Step {step:,} belongs to the parent run: {run} continues {course.parent.checkpoint}. Give that "
            "run's folder instead."
        )
    with on_disk(folder.config) as file:
        options = {**course.phase_at(step).options, "phases": None, "epochs": None} if course else read_options(file)
    config = merge_layers((str(folder.config), options), ("", overrides))
    config = _with_permitted_imports(with_scale(config), overrides, allowed, str(folder.config))
    recipe = find_recipe(config)
    config = resolve(config, recipe.options).model_copy(update={"data_order": config.data_order or "legacy"})
    if not config.global_batch_size or not config.read_run:
        raise InputError(f"{folder.config} was not written by a run: it lacks the global batch size or --read-run.")
    if not 1 <= step < 2**62 // config.global_batch_size:
        raise InputError(f"--step {step} is not a step: they count from 1, as in metrics.jsonl.")
    data, _ = open_split_data(config, recipe, Alone())
    if not data.is_exact:
        raise InputError(f"{run} reads its shards in sequence, so which samples a step had cannot be worked out.")
    newest = None if course else open_newest(folder.stores, ALONE, to_resume=False)
    change = describe_data_change(newest.facts.data, data.describe()) if newest else []
    course = course or plain_course(config.model_dump(mode="json"), data.describe())
    phase = course.phase_at(step)
    orders = course.orders[: phase.order_count]
    if change or orders[-1].ids != data.source_ids:
        reason = change[0] if change else "the data has changed"
        raise InputError(f"The samples of {run} cannot be listed: {reason}. Point --train-data at the original.")
    naflex = naflex_schedule(config)
    if naflex and step > phase.last_step:
        raise InputError(f"--step {step} is past the end of {run}, which has {phase.last_step:,} steps.")
    batch_size, shape = batch_sizes_of(config)(step - 1), naflex.shape(step - 1)._asdict() if naflex else {}
    sampler = continued_sampler(data, config, orders, phase.sample_offset, ALONE)
    ramp = augmentation_ramp(config, data, course, phase)
    in_step = config.model_copy(update={"aug_cfg": weakened(config.aug_cfg, ramp(step - 1) if ramp else 1)})

    def describe(record: Record, seed: int) -> Json:
        seed = seed_of_visit(record, seed, config.views)
        return {"key": record.key, "shard": record.origin, **recipe.describe_sample(in_step, record, seed)}

    entries: list[Json] = []
    for first in range(0, batch_size, _ROWS_AT_ONCE):
        rows = range(first, min(first + _ROWS_AT_ONCE, batch_size))
        for entry, damaged in read_rows(data.source, sampler, step - 1, rows, describe):
            entries.append({"row": len(entries), **entry, **shape, "replaces": damaged[0].key if damaged else None})
    return entries


def _with_permitted_imports(
    config: TrainConfig, overrides: RawOptions, allowed: Sequence[str], origin: str
) -> TrainConfig:
    """A run folder may be somebody else's."""
    recipe = permitted(config.recipe, allowed, origin) if is_import_path(config.recipe) else config.recipe
    parts = (
        DATASET + permitted(part.removeprefix(DATASET), allowed, origin)
        if part.startswith(DATASET) and "train_data" not in overrides
        else part
        for part in (config.train_data or "").split("::")
    )
    return config.model_copy(update={"recipe": recipe, "train_data": "::".join(parts)})
