"""An exponential moving average of the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from clipmill.engine.fsdp import own_part
from clipmill.torch_private import foreach_lerp


class EMA:
    """Of the trainable parameters, each laid out like its original. Create this after the model is sharded.

    The weights after the k-th last update count in proportion to `decay ** k`, and those shares add up to one, as in
    Adam's bias correction. So the starting weights do not linger in a short run.
    """

    def __init__(self, parameters: Mapping[str, Tensor], decay: float, device: torch.device) -> None:
        self._decay = decay
        self._live = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self.weights = {name: parameter.detach().clone() for name, parameter in self._live.items()}
        self.mass = torch.zeros((), dtype=torch.float64, device=device)  # 1 - decay ** updates

    @torch.no_grad()
    def update(self, skip: Tensor) -> None:
        """Take the new weights in, or do nothing, without the host learning which."""
        grown = self._decay * self.mass + (1 - self._decay)
        share = torch.where(skip, 0, (1 - self._decay) / grown).float()
        self.mass = torch.where(skip, self.mass, grown)
        foreach_lerp(_own_parts(self.weights), _own_parts(self._live), [share] * len(self.weights))


def _own_parts(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [own_part(tensor) for tensor in tensors.values()]
