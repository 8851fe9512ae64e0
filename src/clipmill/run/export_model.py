"""Exporting a run, a checkpoint or a published model."""

from collections.abc import Sequence

from clipmill.errors import InputError
from clipmill.export.card import Provenance
from clipmill.export.exporter import export, require_expressible, require_room
from clipmill.models.built_model import BuiltModel
from clipmill.options.common import CheckpointOptions, CommonOptions, ModelOptions
from clipmill.options.derived import import_paths_in
from clipmill.run.folder import RunFolder
from clipmill.run.load import OpenedModel, open_model
from clipmill.storage.urls import Place
from clipmill.terminal import log


def export_model(
    config: CommonOptions,
    library: str,
    folder: Place,
    *,
    alpha: float | None,
    ema: bool,
    overwrite: bool,
    allowed: Sequence[str] = (),
) -> float:
    """Returns the largest difference between our embeddings and the library's."""
    require_room(folder, overwrite=overwrite)
    opened = open_model(config, config.cache_dir, ema=ema, blends=alpha is not None, allowed=allowed)
    if alpha is not None:
        opened.blend(alpha)
    else:
        opened.mention_alpha()
    return export(opened.built, library, folder, _provenance(opened, alpha, ema), opened.recipe_weights)


def export_run(checkpoint: Place, config: CommonOptions, folder: Place) -> None:
    """What `--export` leaves in a run folder."""
    opened = open_model(ModelOptions(model=str(checkpoint)), allowed=import_paths_in(config))
    library = _library_for(config, opened.built)
    if config.alpha is not None:
        opened.blend(config.alpha)
    export(opened.built, library, folder, _provenance(opened, config.alpha, ema=False), opened.recipe_weights)
    log.info(f"exported {checkpoint.name} for {library} to {folder}")


def check_export(config: CheckpointOptions, built: BuiltModel) -> None:
    """Before the time for training is spent."""
    if config.export != "none":
        try:
            require_expressible(built, _library_for(config, built))
        except InputError as error:
            raise InputError(f"--export {config.export} would fail: {error} Or pass --export none.") from None


def _library_for(config: CheckpointOptions, built: BuiltModel) -> str:
    return built.kind if config.export == "native" else config.export


def _provenance(opened: OpenedModel, alpha: float | None, ema: bool) -> Provenance:
    if (checkpoint := opened.checkpoint) is None:
        return Provenance(opened.options.model)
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
    return Provenance(run.config["name"], run.config, facts, scores, about)
