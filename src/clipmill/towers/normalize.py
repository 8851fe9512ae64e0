"""From the loader's pictures to a tower's input, and from its output to unit vectors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmill.contracts import Json


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, preprocess: Json) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(preprocess[name]).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """From batch x height x width x RGB, in uint8 or already normalized, to channels first."""
        images = images.permute(0, 3, 1, 2).contiguous()
        return images.to(self.mean.dtype).sub_(self.mean).div_(self.std) if images.dtype == torch.uint8 else images

    def patches(self, patches: Tensor) -> Tensor:
        """The same for any shape that ends in RGB, which stays last."""
        if patches.dtype != torch.uint8:
            return patches
        return patches.to(self.mean.dtype).sub_(self.mean.flatten()).div_(self.std.flatten())


def unit(features: Tensor) -> Tensor:
    """In at least float32, whatever autocast gave."""
    return F.normalize(features.to(torch.promote_types(features.dtype, torch.float32)), dim=-1)


def in_compute_dtype(x: Tensor) -> Tensor:
    """As autocast would give it to a matrix product."""
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_on else x
