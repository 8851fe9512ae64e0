"""The model that a region recipe trains, and what those recipes' objectives share."""

from collections.abc import Callable

from torch import Tensor, nn

from clipmill.contracts import Batch, Objective
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.evaluation.encoder import Encoder
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import build_skeleton
from clipmill.models.footprint import Footprint
from clipmill.options.base import resolved
from clipmill.options.derived import is_pretrained
from clipmill.options.model import ModelOptions
from clipmill.recipes.recipe import Method
from clipmill.recipes.regions.class_vectors import ClassVectors
from clipmill.recipes.regions.options import RegionOptions
from clipmill.recipes.regions.region_data import region_reader
from clipmill.recipes.regions.transform import RegionTransform
from clipmill.recipes.shared.adapt import adapt
from clipmill.recipes.shared.teacher import teacher_footprint
from clipmill.terminal import log
from clipmill.towers.dense import dense_tower
from clipmill.towers.freeze import hold_statistics
from clipmill.towers.roi_pool import pool_boxes
from clipmill.towers.tower import ClipModel, compile_block

_PROMPTS_AT_ONCE = 256


class Student(nn.Module):
    """From a batch to a unit vector for each of its regions."""

    def __init__(self, built: BuiltModel, config: RegionOptions) -> None:
        super().__init__()
        model, self.tower = built.model, dense_tower(built.model, config.model)
        self.side = self.tower.whole_cells(resolved(config.det_image_size))
        # As published, only the blocks train, unless the options say which parts do.
        is_told = config.lock_image or config.unfreeze_blocks is not None
        blocks = nn.ModuleList(self.tower.blocks()[-(config.train_blocks or 0) :])
        free = set((model.visual if is_told else blocks).parameters())
        frozen: list[nn.Module | Tensor] = [
            *(parameter for parameter in model.parameters() if parameter not in free),
            *self.tower.unused(),
        ]
        stock = config.model_copy(update={"fast_towers": False, "torchcompile": False})
        adapted = adapt(built, stock, frozen)
        if not adapted.parameter_groups:
            raise InputError(f"--lock-image leaves --recipe {config.recipe} nothing to train. Use --unfreeze-blocks.")
        hold_statistics(model.visual.modules())  # a few canvases, partly black, would spoil them
        if config.torchcompile:
            for block in self.tower.called_blocks():
                compile_block(block, config, dynamic=None)
        self.towers, self.parameter_groups = adapted.towers, adapted.parameter_groups
        cells = self.side // self.tower.stride
        self.summary = {
            "image tower": f"dense, on a canvas of {self.side} pixels: {cells} x {cells} cells",
            "trainable": adapted.summary["trainable"],
        }

    def forward(self, batch: Batch) -> Tensor:
        return pool_boxes(self.tower(self.towers.normalize(batch["images"])), batch["pictures"], batch["boxes"])


class RegionObjective(Objective):
    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student = student

    def set_up(self, model: ClipModel, world: World) -> None:
        """Once the weights are in place and on the device."""

    def sharding_units(self) -> list[nn.Module]:
        return self.student.tower.called_blocks()

    def as_method(
        self,
        config: RegionOptions,
        chance_loss: Callable[[int], float],
        summary: dict[str, str],
        crop_size: tuple[int, int] | None = None,
    ) -> Method:
        student = self.student
        transform = RegionTransform(region_reader(config), student.side, crop_size, config.crop_scale or 1)
        kind = {"grid": "cells of a random grid", "proposals": "proposals", None: "labelled boxes"}[config.regions]
        summary = student.summary | {"regions": f"up to {config.max_boxes} {kind} per image"} | summary
        return Method(self, transform, student.parameter_groups, chance_loss, summary, set_up=self.set_up)


def check_student(config: RegionOptions) -> None:
    require_dense_features(config, config.model, config.cache_dir)
    if not is_pretrained(config) and config.resume == "latest":
        log.warning(f"--recipe {config.recipe} fine-tunes, but {config.model} has random weights. Pass --pretrained.")


def region_footprint(config: RegionOptions, model: Footprint) -> Footprint:
    """The student sees a canvas. The teacher, which may be its starting self, sees that or a crop of each region."""
    canvas = 3 * resolved(config.det_image_size) ** 2
    teacher = teacher_footprint(config, config.cache_dir) or (model if config.teacher_view else None)
    if teacher:
        teacher = teacher.enlarged(resolved(config.max_boxes) * teacher.input_values if config.crop_scale else canvas)
    return model.enlarged(canvas)._replace(teacher=teacher)


def require_dense_features(options: ModelOptions, name: str, cache_dir: str | None, cure: str = "") -> None:
    """Before any weights or data are read."""
    dense_tower(build_skeleton(options, "meta", cache_dir).model, name, cure)


def embed_classes(
    classes: ClassVectors, model: ClipModel, built: BuiltModel, world: World, config: RegionOptions
) -> Tensor:
    encoder = Encoder(model, built, world, _PROMPTS_AT_ONCE, config, {}, config.fast_towers)
    with encoder.evaluating():
        return classes.for_model(encoder)
