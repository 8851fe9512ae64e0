"""Frozen models that embed a batch's regions. They are not modules, and so stay out of DDP, FSDP and checkpoints."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from clipmill.contracts import Batch
from clipmill.models.built_model import BuiltModel
from clipmill.recipes.regions.options import RegionOptions
from clipmill.towers.dense import dense_tower
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.roi_pool import pool_boxes

_CROPS_AT_ONCE = 256


class Teacher(ABC):
    crop_size: tuple[int, int] | None = None  # if the batch must bring crops

    def __init__(self, built: BuiltModel, *, fast: bool) -> None:
        self.built = built
        self.towers = Towers(built.model, built.preprocess, built.tokenizer, fast=fast).eval().requires_grad_(False)

    def __call__(self, batch: Batch) -> Tensor:
        """A unit vector for each region."""
        boxes = batch["boxes"]
        return self._embed(batch) if len(boxes) else boxes.new_zeros(0, self.built.model.embed_dim)

    @abstractmethod
    def _embed(self, batch: Batch) -> Tensor: ...


class CropTeacher(Teacher):
    """Sees each region as a picture of its own."""

    def __init__(self, built: BuiltModel, config: RegionOptions) -> None:
        super().__init__(built, fast=config.fast_towers)
        self.crop_size = tuple(built.preprocess["size"])

    def _embed(self, batch: Batch) -> Tensor:
        return torch.cat([self.towers.encode_images(crops) for crops in batch["crops"].split(_CROPS_AT_ONCE)])


class DenseTeacher(Teacher):
    """Pools the regions from its own cells of the student's canvas."""

    def __init__(self, built: BuiltModel) -> None:
        super().__init__(built, fast=False)
        self._tower = dense_tower(built.model)

    def _embed(self, batch: Batch) -> Tensor:
        images = self.towers.normalize(batch["images"].index_select(0, batch["occupied"]))
        # Its patches may not divide the canvas, and to drop the remainder would shift every box.
        if (side := self._tower.whole_cells(images.shape[-1])) != images.shape[-1]:
            images = F.interpolate(images, (side, side), mode="bicubic")
        return pool_boxes(self._tower(images), batch["among_occupied"], batch["boxes"])
