"""RegionCLIP: a box's pooled cells learn its class, with a sigmoid loss over a federated set of classes."""

import math

import torch
from torch import Tensor

from clipmill.contracts import Batch, Json, Outputs
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel
from clipmill.options.base import resolved
from clipmill.recipes.recipe import Method, Recipe
from clipmill.recipes.regions.class_maps import class_maps
from clipmill.recipes.regions.class_names import read_vocabulary
from clipmill.recipes.regions.class_vectors import ClassVectors
from clipmill.recipes.regions.demos import REGIONCLIP_DEMO
from clipmill.recipes.regions.losses import federated_classes, federated_loss
from clipmill.recipes.regions.options import RegionClipOptions, RegionOptions
from clipmill.recipes.regions.region_data import classes_in_data, describe_sample, open_data, open_evaluations
from clipmill.recipes.regions.student import RegionObjective, Student, check_student, embed_classes, region_footprint
from clipmill.towers.tower import ClipModel


class RegionClip(RegionObjective):
    """The set of classes depends on every label of the global batch, which makes this a joint loss."""

    one_row_per_sample = True

    def __init__(self, student: Student, built: BuiltModel, classes: ClassVectors, config: RegionOptions) -> None:
        super().__init__(student)
        self._built, self._classes, self._config = built, classes, config
        self._slots, self._fewest = resolved(config.max_boxes), resolved(config.federated_classes)

    def set_up(self, model: ClipModel, world: World) -> None:
        scale = model.logit_scale.detach().exp().clamp(1, 100)
        self.scaled_classes = scale * embed_classes(self._classes, model, self._built, world, self._config)

    def forward(self, batch: Batch) -> Outputs:
        regions, places = self.student(batch), (batch["pictures"], batch["slots"])
        empty = regions.new_zeros(len(batch["images"]), self._slots, regions.shape[1])
        labels = batch["labels"].new_full(empty.shape[:2], -1).index_put(places, batch["labels"])
        return Outputs({"regions": empty.index_put(places, regions), "labels": labels, "seeds": batch["seeds"]}, {})

    def joint_loss(self, features: dict[str, Tensor], rows: range) -> Tensor:
        labels, own = features["labels"], slice(rows.start, rows.stop)
        chosen = federated_classes(labels, len(self._classes), self._fewest, features["seeds"][0])
        logits = features["regions"][own].flatten(0, 1) @ self.scaled_classes.T
        return federated_loss(logits, labels[own].flatten(), chosen) / torch.clamp((labels >= 0).sum(), min=1)


def _open_classes(config: RegionOptions) -> ClassVectors | None:
    """None if the data has no categories, which opening it will explain."""
    if (categories := classes_in_data(config)) is None:
        return None
    classes = read_vocabulary(config.class_names) if config.class_names else categories
    if len(classes.names) != len(categories.names):
        raise InputError(
            f"--class-names {classes.origin} has {len(classes.names):,} classes, but {categories.origin} has "
            f"{len(categories.names):,}. It needs a name for each, in ascending category id."
        )
    return ClassVectors.open(classes, config.class_template, config.class_embeddings, "--class-embeddings")


def _choose_loss(config: RegionOptions, architecture: Json) -> str:
    check_student(config)
    if config.class_names and config.class_embeddings:
        raise InputError("--class-names has no effect with --class-embeddings. Give only one.")
    if classes := _open_classes(config):
        classes.require_width(architecture["embed_dim"], config.model)
    return "regionclip"


def _build(config: RegionOptions, built: BuiltModel) -> Method:
    classes = _open_classes(config)
    assert classes, "the data has been checked"
    fewest = min(len(classes), resolved(config.federated_classes))
    summary = {"classes": f"{len(classes):,}, of which at least {fewest:,} are in a step's loss"}
    objective = RegionClip(Student(built, config), built, classes, config)
    return objective.as_method(config, lambda _: fewest * math.log(2), summary)


RECIPE = Recipe(
    _choose_loss,
    open_data,
    open_evaluations,
    _build,
    describe_sample,
    illustrate=class_maps,
    options=RegionClipOptions,
    footprint=region_footprint,
    demo=REGIONCLIP_DEMO,
)
