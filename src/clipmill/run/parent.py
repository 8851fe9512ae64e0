"""Starting a run from another run's checkpoint, as `--continue-from` does. The parent is only read."""

from clipmill.checkpoint.contents import Checkpoint
from clipmill.checkpoint.discovery import is_checkpoint_folder, open_named, open_newest
from clipmill.config.course import Course, Parent
from clipmill.config.layers import merge_layers
from clipmill.config.phases import inheritance, refuse_code, with_inherited_options
from clipmill.config.resolve import resolve
from clipmill.config.train_config import TrainConfig
from clipmill.data.order_options import with_stored_order
from clipmill.data.training_data import TrainingData
from clipmill.distributed import World
from clipmill.errors import InputError, first_line
from clipmill.options.common import CommonOptions
from clipmill.recipes.lookup import find_recipe
from clipmill.recipes.recipe import Recipe
from clipmill.run.course import Outset, course_of, order_of
from clipmill.run.folder import RunFolder
from clipmill.run.run_data import open_split_data
from clipmill.storage.files import publish
from clipmill.storage.journal import METRICS, PARENT_METRICS, Journal, json_line
from clipmill.storage.urls import Place, is_within, place_of
from clipmill.terminal import log


def refuse_own_parent(config: TrainConfig, folder: RunFolder) -> None:
    if not config.continue_from:
        return
    if any(is_within(place_of(config.continue_from), home) for home in folder.homes):
        raise InputError(
            f"--continue-from starts a new run, and {folder.path} is its parent's folder. Give another --name."
        )
    if config.resume != "latest" and not folder.holds(place_of(config.resume)):
        raise InputError("Give --continue-from or --resume, not both: each says where the run starts.")


def find_outset(
    config: TrainConfig, folder: RunFolder, checkpoint: Checkpoint | None, world: World
) -> tuple[Outset, Checkpoint | None]:
    """`checkpoint` is the one to resume. Only a run that has none opens its parent's. Every rank calls this."""
    if checkpoint:
        before = course_of(checkpoint)
        if config.continue_from not in (None, before.parent and before.parent.named):
            raise InputError(
                f"{folder.path} holds a run that did not start from {config.continue_from}. Give another --name, "
                f"or resume that run with --config {folder.config}."
            )
        return Outset(before, checkpoint.step, before.parent), checkpoint
    if not config.continue_from:
        return Outset(), None
    checkpoint = _open_parent(place_of(config.continue_from), world)
    before, facts = course_of(checkpoint), checkpoint.facts
    of_phase = dict(facts.config)
    if (
        of_phase["global_batch_size"]
        == (of_phase["batch_size"] or 0) * of_phase["accum_freq"] * facts.batch["world_size"]
    ):
        of_phase["global_batch_size"] = None  # it stays, unless another --batch-size makes it grow as it did there
    options, shares_phases = inheritance(config, of_phase, before.options, before.number_at(checkpoint.step))
    parent = Parent(
        named=config.continue_from,
        checkpoint=str(checkpoint.path),
        step=checkpoint.step,
        options=dict(options),
        shares_phases=shares_phases,
    )
    return Outset(before, checkpoint.step, parent, is_branch=True), checkpoint


def completed(config: TrainConfig, parent: Parent | None) -> TrainConfig:
    """A run's resolved options. Under `--continue-from`, those that were not given are the parent's."""
    if not (config.continue_from and parent):
        return config
    config = with_inherited_options(config, parent)
    return resolve(config, find_recipe(config).options)


def with_sources_told_apart(
    course: Course, checkpoint: Checkpoint, now: TrainingData, recipe: Recipe, world: World
) -> Course:
    """A checkpoint of release 0.1.0 has one fingerprint for a whole mixture, so that is opened again."""
    options, stored = checkpoint.facts.config, checkpoint.facts.data
    if "sources" in stored or "::" not in options["train_data"]:
        return course
    try:
        if now.source.fingerprint != stored["fingerprint"]:
            refuse_code({"train_data": options["train_data"]}, str(checkpoint.path))
            config = with_stored_order(merge_layers((str(checkpoint.path), {**options, "epochs": None})), options)
            now, _ = open_split_data(config, recipe, world)
        if now.source.fingerprint != stored["fingerprint"]:
            raise InputError("its data has changed")
    except InputError as error:
        log.warning(
            f"Cannot find the position in each source of {checkpoint.path}, so all of them start from the "
            f"beginning: {first_line(error)}"
        )
        return course
    order = order_of(CommonOptions.model_construct(**options), stored | {"sources": now.describe()["sources"]}, 0)
    return course.model_copy(update={"orders": [order]})


def copy_parents_metrics(checkpoint: Checkpoint, target: Place) -> None:
    """So that the report draws one line, whatever becomes of the parent."""
    run = checkpoint.path.parent.parent
    names = (PARENT_METRICS, METRICS) if checkpoint.path.parent.name == "checkpoints" else ()
    lines = (line for name in names for line in Journal(run / name).entries() if line["step"] <= checkpoint.step)
    with publish(target / PARENT_METRICS) as file:
        file.writelines(json_line(line).encode() for line in lines)


def _open_parent(path: Place, world: World) -> Checkpoint:
    if world.on_main(lambda: path.is_dir() and not is_checkpoint_folder(path)):
        checkpoint = open_newest(RunFolder(path.parent if path.name == "checkpoints" else path).stores, world)
    else:
        checkpoint = open_named(path, world)
    if checkpoint is None:
        raise InputError(
            f"--continue-from {path} is neither a checkpoint of clipmill's nor a run that has one. Pass "
            "open_clip's checkpoints as --resume, and a file of weights alone as --pretrained."
        )
    if not checkpoint.can_resume:
        raise InputError(f"{path} comes without its optimizer state. Give its step_N.pt folder, or use --pretrained.")
    return checkpoint
