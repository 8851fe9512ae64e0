"""Exporting a run, a checkpoint or a published model."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from clipmill.checkpoint.store import BEST, CheckpointStore
from clipmill.errors import InputError
from clipmill.export.base_model import base_models
from clipmill.export.card import Provenance
from clipmill.export.exporter import export, require_expressible, require_room
from clipmill.models.built_model import BuiltModel
from clipmill.options.common import CommonOptions
from clipmill.options.derived import import_paths_in
from clipmill.options.model import ModelOptions
from clipmill.options.outputs import CheckpointOptions
from clipmill.run.course import course_of
from clipmill.run.folder import RunFolder
from clipmill.run.load import OpenedModel, open_model
from clipmill.scores import AVERAGED, PREFIX
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log


class Exported(NamedTuple):
    largest_difference: float  # between our embeddings and the library's
    step: int | None  # None for a model that is not a run's


def export_model(
    config: CommonOptions,
    library: str,
    folder: Place,
    *,
    alpha: float | None,
    ema: bool,
    overwrite: bool,
    best: bool = False,
    allowed: Sequence[str] = (),
) -> Exported:
    require_room(folder, overwrite=overwrite)
    given = place_of(os.path.expanduser(config.model))
    store = CheckpointStore(given if given.name == "checkpoints" else given / "checkpoints")
    has_best = (store.folder / BEST).is_file()
    if best and not has_best:
        raise InputError(f"--best needs a run folder with checkpoints/{BEST}, which `train --best-metric` keeps.")
    if best:
        config = config.model_copy(update={"model": str(store.folder / BEST)})
    opened = open_model(config, config.cache_dir, ema=ema, blends=alpha is not None, allowed=allowed)
    step = opened.checkpoint.step if opened.checkpoint else None
    if has_best and not best and (best_step := store.best_step()) not in (None, step):
        log.info(f"note: this is step {step:,}, the newest. The best is step {best_step:,}: pass --best for that.")
    if best and not ema and opened.checkpoint and _judges_average(opened.checkpoint.facts.config.get("best_metric")):
        log.info("note: this step is the best by its EMA weights. Pass --ema for those.")
    if alpha is not None:
        opened.blend(alpha)
    else:
        opened.mention_alpha()
    return Exported(export(opened.built, library, folder, _provenance(opened, alpha, ema), opened.recipe_weights), step)


def export_run(newest: Place, config: CommonOptions, folder: Place) -> None:
    """What `--export` leaves in a run folder. Under `--best-metric`, the weights that scored best."""
    best = RunFolder.of(config).stores[0].folder / BEST
    checkpoint = best if config.best_metric and best.is_file() else newest
    ema = checkpoint is best and _judges_average(config.best_metric)
    opened = open_model(ModelOptions(model=str(checkpoint)), ema=ema, allowed=import_paths_in(config))
    assert opened.checkpoint
    library = _library_for(config, opened.built)
    if config.alpha is not None:
        opened.blend(config.alpha)
    export(opened.built, library, folder, _provenance(opened, config.alpha, ema), opened.recipe_weights)
    why = f", the best by {config.best_metric}," if checkpoint is best else ""
    log.info(f"exported step {opened.checkpoint.step:,}{why} for {library} to {folder}")


def check_export(config: CheckpointOptions, built: BuiltModel) -> None:
    """Before the time for training is spent."""
    if config.export != "none":
        try:
            require_expressible(built, _library_for(config, built))
        except InputError as error:
            raise InputError(f"--export {config.export} would fail: {error} Or pass --export none.") from None


def _judges_average(metric: str | None) -> bool:
    return (metric or "").removeprefix(PREFIX).startswith(AVERAGED)


def _library_for(config: CheckpointOptions, built: BuiltModel) -> str:
    return built.kind if config.export == "native" else config.export


def _provenance(opened: OpenedModel, alpha: float | None, ema: bool) -> Provenance:
    if (checkpoint := opened.checkpoint) is None:
        return Provenance(opened.options.model, base_models=base_models(opened.options))
    run, is_blended = checkpoint.facts, alpha not in (None, 1)
    facts = {"steps": checkpoint.step, "samples_seen": checkpoint.contents["samples_seen"]}
    facts |= {"samples_in_the_data": run.data["samples"], "weights": "the moving average" if ema else "as trained"}
    facts |= {"blended_with_the_starting_weights_at_alpha": alpha} if is_blended else {}
    homes = checkpoint.path.parent, checkpoint.path.parent.parent
    lines = (line for home in homes if home.name == "checkpoints" for line in RunFolder(home.parent).evaluations())
    scores = {
        name.removeprefix("eval/").removeprefix("ema_"): round(score, 5)
        for line in lines
        if line["step"] == checkpoint.step
        for name, score in line.items()
        if name.startswith("eval/") and name.startswith("eval/ema_") == ema and score is not None
    }
    scored = ""
    if opened.own_alpha != (1 if alpha is None else alpha):
        scored = (
            ", **before blending**" if opened.own_alpha == 1 else f", **for the blend at alpha {opened.own_alpha:g}**"
        )
    about = f"Measured during the run, at this step{scored}. Accuracies are fractions."
    config = CommonOptions.model_construct(**run.config)
    schedule = course_of(checkpoint).phase_at(checkpoint.step).schedule
    settings = {**run.config, "warmup": schedule.warmup, "lr_scheduler": schedule.name}  # as they took effect
    return Provenance(run.config["name"], settings, facts, scores, about, base_models(config))
