"""The model that a region recipe trains, and what those recipes' objectives share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from clipmill.config.defaults import is_pretrained
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Batch, Objective
from clipmill.data.regions import RegionTransform
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.evaluation.class_vectors import ClassVectors
from clipmill.evaluation.encoder import Encoder
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import build_skeleton
from clipmill.options.common import ModelOptions
from clipmill.recipes.adapting import adapt
from clipmill.recipes.recipe import Method
from clipmill.recipes.regions.opening import region_reader
from clipmill.terminal import log
from clipmill.towers.dense import dense_tower
from clipmill.towers.freeze import hold_statistics
from clipmill.towers.roi_pool import pool_boxes

_PROMPTS_AT_ONCE = 256


class Student(nn.Module):
    """From a batch to a unit vector for each of its regions."""

    def __init__(self, built: BuiltModel, config: TrainConfig) -> None:
        super().__init__()
        assert config.det_image_size, "the options are not resolved"
        model, self.tower = built.model, dense_tower(built.model, config.model)
        self.side = self.tower.whole_cells(config.det_image_size)
        # As published, only the blocks train, unless the options say which parts do.
        is_told = config.lock_image or config.unfreeze_blocks is not None
        free = set((model.visual if is_told else nn.ModuleList(self.tower.blocks())).parameters())
        frozen = [*(parameter for parameter in model.parameters() if parameter not in free), *self.tower.unused()]
        stock = config.model_copy(update={"fast_towers": False, "torchcompile": False})
        adapted = adapt(built, stock, frozen)
        if not adapted.parameter_groups:
            raise InputError(f"--lock-image leaves --recipe {config.recipe} nothing to train. Use --unfreeze-blocks.")
        hold_statistics(model.visual)  # a few canvases, partly black, would spoil them
        for block in self.tower.called_blocks() if config.torchcompile else ():
            block.compile(backend=config.torchcompile_backend, mode=config.torchcompile_mode)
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

    def set_up(self, model: Any, world: World) -> None:
        """Once the weights are in place and on the device."""

    def sharding_units(self) -> list[nn.Module]:
        return self.student.tower.called_blocks()

    def as_method(
        self,
        config: TrainConfig,
        chance_loss: Callable[[int], float],
        summary: dict[str, str],
        crop_size: tuple[int, int] | None = None,
    ) -> Method:
        student = self.student
        transform = RegionTransform(region_reader(config), student.side, crop_size, config.crop_scale or 1)
        kind = {"grid": "cells of a random grid", "proposals": "proposals", None: "labelled boxes"}[config.regions]
        summary = student.summary | {"regions": f"up to {config.max_boxes} {kind} a picture"} | summary
        return Method(self, transform, student.parameter_groups, chance_loss, summary, set_up=self.set_up)


def check_student(config: TrainConfig) -> None:
    require_dense_features(config, config.model, config.cache_dir)
    if not is_pretrained(config) and config.resume == "latest":
        log.warning(f"--recipe {config.recipe} fine-tunes, but {config.model} has random weights. Pass --pretrained.")


def require_dense_features(options: ModelOptions, name: str, cache_dir: str | None, cure: str = "") -> None:
    """Before any weights or data are read."""
    dense_tower(build_skeleton(options, "meta", cache_dir).model, name, cure)


def embed_classes(classes: ClassVectors, model: Any, built: BuiltModel, world: World, config: TrainConfig) -> Tensor:
    encoder = Encoder(model, built, world, _PROMPTS_AT_ONCE, config)
    with encoder.evaluating():
        return classes.for_model(encoder)
