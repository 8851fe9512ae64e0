"""The pictures, regions and evaluations that a region recipe's options ask for."""

from clipmill.contracts import Json
from clipmill.data.training_data import TrainingData, open_training_data
from clipmill.errors import InputError
from clipmill.evaluation.task import RunEvaluation
from clipmill.evaluation.task_factory import open_tasks, open_zero_shot_tasks
from clipmill.models.factory import read_architecture
from clipmill.options.base import refuse_changed, resolved
from clipmill.options.derived import recipe_family
from clipmill.recipes.regions.annotations import add_regions, list_pictures
from clipmill.recipes.regions.class_names import Vocabulary
from clipmill.recipes.regions.coco import read_coco
from clipmill.recipes.regions.options import PANOPTIC_FILES, RegionOptions, box_sides
from clipmill.recipes.regions.panoptic import PanopticTask
from clipmill.recipes.regions.transform import Chooser, GridCells, LabelledBoxes, Proposals, RegionReader, grid_shapes
from clipmill.sources.autodetect import Part, open_pictures
from clipmill.sources.records import Record, Team
from clipmill.storage.urls import place_of


def open_data(config: RegionOptions, team: Team) -> TrainingData:
    return open_training_data(config, team, lambda name, _, team: _open_part(name, config, team))


def open_evaluations(config: RegionOptions, team: Team) -> list[RunEvaluation]:
    """`--val-data` may also be pairs, to watch what becomes of retrieval."""
    if not config.val_data or read_coco(config.val_data, config.csv_encoding) is None:
        refuse_changed(config, PANOPTIC_FILES, f"needs a COCO panoptic or instance file, not {config.val_data}.")
        return open_tasks(config, team)
    task = PanopticTask.open(config.val_data, config)
    task.classes.require_width(read_architecture(config, cache_dir=config.cache_dir)["embed_dim"], config.model)
    names = {name: name for name in task.metric_names}
    return [RunEvaluation(task, config, config.val_frequency, names), *open_zero_shot_tasks(config, team)]


def classes_in_data(config: RegionOptions) -> Vocabulary | None:
    """The categories of the COCO files among the training data, which must agree."""
    files = (read_coco(name, config.csv_encoding) for name in (config.train_data or "").split("::"))
    found = [coco.classes for coco in files if coco and coco.classes]
    for other in found:
        if other.names != found[0].names:
            raise InputError(
                f"{found[0].origin} and {other.origin} have different categories. Give both the same list."
            )
    return found[0] if found else None


def region_reader(config: RegionOptions) -> RegionReader:
    most = resolved(config.max_boxes)
    choose: Chooser = LabelledBoxes(most)
    if config.regions == "proposals":
        choose = Proposals(most, box_sides(config))
    elif config.max_split:
        choose = GridCells(grid_shapes(config.max_split, finer=recipe_family(config) == "densevlm"), most)
    return RegionReader(choose, config.max_image_pixels)


def describe_sample(config: RegionOptions, record: Record, seed: int) -> Json:
    pixels, (boxes, labels) = region_reader(config)(record, seed)
    return {
        "caption": f"{len(boxes)} region(s)",
        "width": pixels.shape[1],
        "height": pixels.shape[0],
        "boxes": boxes.astype(float).round(2).tolist(),
        **({} if labels is None else {"labels": labels.tolist()}),
    }


def _open_part(name: str, config: RegionOptions, team: Team) -> Part:
    needs_boxes = config.regions != "grid"
    if (coco := read_coco(name, config.csv_encoding)) is None:
        if needs_boxes:
            asker = "--regions proposals" if config.regions else f"--recipe {config.recipe}"
            fault = "is not a file in COCO's format" if place_of(name).exists() else "does not exist"
            raise InputError(f"{asker} needs boxes, and {name} {fault}. Give a COCO or LVIS file as --train-data.")
        return open_pictures(name, config, team)
    source, kept = list_pictures(name, coco, config.max_damaged_fraction, config.data_root, "--data-root")
    if needs_boxes:
        add_regions(source, kept, coco, config.max_damaged_fraction, needs_labels=config.regions is None)
    return source
