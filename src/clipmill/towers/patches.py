"""NaFlex images, and the batches that the loader makes of them.

An image is a grid of patches: rows x columns x patch height x patch width x RGB. So it tells its own shape.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from timm.data.naflex_transforms import get_image_size_for_seq
from torch import Tensor

from clipmill.contracts import Batch, Json

_RUN = "patch_runs/"


def naflex_preprocess(seq_len: int, patch_size: int) -> Json:
    """`size` is that of a square image with as many patches."""
    side = math.ceil(math.sqrt(seq_len)) * patch_size
    return {"size": [side, side], "naflex": {"seq_len": seq_len, "patch_size": patch_size}}


def patched_size(height: int, width: int, seq_len: int, patch_size: int) -> tuple[int, int]:
    """The largest size in pixels of about this shape that has at most `seq_len` whole patches."""
    # Any longer image becomes one line of patches too, and timm's search fails on the very longest.
    sides = min(height, seq_len * width), min(width, seq_len * height)
    return get_image_size_for_seq(sides, patch_size, seq_len)[1]


def as_patches(image: Tensor, patch_size: int) -> Tensor:
    """From height x width x RGB."""
    return image.unflatten(1, (-1, patch_size)).unflatten(0, (-1, patch_size)).transpose(1, 2)


def pad_patches(images: Sequence[Tensor], length: int | None = None) -> Batch:
    """As the libraries take them: a row for each image, padded to `length` or else to the longest."""
    grids = [(len(image), image.shape[1]) for image in images]
    length = length or max(map(math.prod, grids))
    patches = images[0].new_zeros(len(images), length, *images[0].shape[2:])
    coordinates = torch.zeros(len(images), length, 2, dtype=torch.int64)
    for row, (image, (down, across)) in enumerate(zip(images, grids, strict=True)):
        patches[row, : down * across] = image.flatten(0, 1)
        coordinates[row, : down * across] = torch.cartesian_prod(torch.arange(down), torch.arange(across))
    shapes = torch.tensor(grids)
    valid = torch.arange(length) < shapes.prod(1, keepdim=True)
    return {"patches": patches, "patch_coord": coordinates, "patch_valid": valid, "patch_grids": shapes}


@dataclass(frozen=True)
class PackPatches:
    """Lays the patches of all images end to end, with no padding, and works out all that depends on their shapes.

    Images with equally many patches form a run, which can attend without a mask. Each run has an empty tensor under
    `patch_runs/`, whose shape tells the host its images and their length. `patch_slots` and `patch_valid` give each
    image's tokens among the packed ones. `patch_rows` and `patch_columns` weight the table of positions for each patch.
    """

    table: tuple[int, int]  # the rows and columns of the learned positions
    mode: str = "bilinear"
    antialias: bool = True
    align_corners: bool = False
    keeps_aspect: bool = False  # the table is resized to a square and then cut
    prefix: int = 0  # tokens that the tower puts before each image's patches

    def __call__(self, images: Sequence[Tensor]) -> Batch:
        lengths = torch.tensor([len(image) * image.shape[1] for image in images])
        order = lengths.argsort(stable=True)
        packed = [images[number] for number in order.tolist()]
        patches = packed[0].new_empty(int(lengths.sum()), *packed[0].shape[2:])
        for image, part in zip(packed, patches.split(lengths[order].tolist()), strict=True):
            part.view_as(image).copy_(image)
        rows, columns = zip(*(self._position_weights(*image.shape[:2]) for image in packed), strict=True)
        tokens = lengths + self.prefix
        starts = (tokens[order].cumsum(0) - tokens[order])[order.argsort()]
        places = torch.arange(int(tokens.max()))
        valid = places < tokens[:, None]
        runs = itertools.groupby(lengths[order].tolist())
        return {
            "patches": patches,
            "patch_rows": torch.cat(rows),
            "patch_columns": torch.cat(columns),
            "patch_slots": starts[:, None] + places * valid,
            "patch_valid": valid,
            **{f"{_RUN}{length}": torch.empty(len(list(run)), length, 0) for length, run in runs},
        }

    def _position_weights(self, down: int, across: int) -> tuple[Tensor, Tensor]:
        """Resizing is linear, and acts on each direction by itself."""
        sizes = (max(down, across),) * 2 if self.keeps_aspect else (down, across)
        if (down, across) == self.table:
            sizes = self.table
        rows, columns = (
            _resize_matrix(old, new, self.mode, self.antialias, self.align_corners)
            for old, new in zip(self.table, sizes, strict=True)
        )
        return rows[:down].repeat_interleave(across, dim=0), columns[:across].repeat(down, 1)


def runs_in(batch: Batch) -> list[tuple[int, int]]:
    """Of a packed batch, in order: how many images each run has, and how many patches each of those."""
    return [(len(run), run.shape[1]) for name, run in batch.items() if name.startswith(_RUN)]


@lru_cache(maxsize=1024)
def _resize_matrix(old: int, new: int, mode: str, antialias: bool, align_corners: bool) -> Tensor:
    identity = torch.eye(old, device="cpu")[None, None]
    return F.interpolate(identity, (new, old), mode=mode, antialias=antialias, align_corners=align_corners)[0, 0]
