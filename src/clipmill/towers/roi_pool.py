"""From a map of unit vectors, batch x width x rows x columns, to a unit vector for each box or mask."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align

from clipmill.images.crop import fitted_size
from clipmill.towers.normalize import unit


def pool_boxes(cells: Tensor, pictures: Tensor, boxes: Tensor) -> Tensor:
    """Box n is of picture `pictures[n]`. Its left, top, right and bottom are shares of the map's sides."""
    left, top, right, bottom = boxes.to(cells.dtype).unbind(1)
    rows, columns = cells.shape[2:]
    places = torch.stack([pictures.to(cells.dtype), left * columns, top * rows, right * columns, bottom * rows], dim=1)
    return unit(roi_align(cells, places, output_size=1, sampling_ratio=-1, aligned=True).flatten(1))


def select_cells(mask: Tensor, grid: tuple[int, int]) -> Tensor:
    """The cells that a picture's mask covers, when the picture is fitted into the top left of the map."""
    height, width = fitted_size((mask.shape[0], mask.shape[1]), grid)
    # Antialiasing would spread the mask over its neighbours.
    shrunk = F.interpolate(mask[None, None].float(), (height, width), mode="bicubic", antialias=False)[0, 0]
    return F.pad(shrunk > 0, (0, grid[1] - width, 0, grid[0] - height))


def pool_selections(cells: Tensor, selections: Tensor) -> Tensor:
    """For one picture's map. A selection without a cell gives zeros."""
    return unit(selections.flatten(1).to(cells.dtype) @ cells.flatten(1).T)
