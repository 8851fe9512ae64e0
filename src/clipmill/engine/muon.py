"""Muon for the blocks' matrices, and AdamW for everything else.

Muon steps along the orthogonal matrix nearest to its momentum, so every direction of a layer learns at one pace.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from clipmill.contracts import ParameterGroup
from clipmill.distributed import World, split_evenly
from clipmill.engine.fsdp import own_part, whole_tensor
from clipmill.torch_private import AdamW

_MOMENTUM = 0.95
# A quintic that drives every singular value near 1 in a few rounds (Jordan et al., 2024).
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
# A square matrix's step, in spectral norm, over the rate. At a ViT's widths that is about the size of AdamW's step.
_STEP_SIZE = 10
_NARROWEST = 16


def with_muon(groups: list[ParameterGroup], blocks: list[nn.Module]) -> list[ParameterGroup]:
    """Split the groups. Depthwise kernels and other thin weights stay with AdamW."""
    matrices = {p for block in blocks for p in block.parameters() if p.ndim > 1 and min(p.shape[:2]) >= _NARROWEST}
    return [
        group | {"params": [p for p in group["params"] if (p in matrices) == is_matrix], "muon": is_matrix}
        for group in groups
        for is_matrix in (False, True)
    ]


class MuonWithAdamW(AdamW):
    """Like a fused optimizer, it heeds the attributes `found_inf` and `grad_scale` without the host reading them."""

    found_inf: Tensor
    grad_scale: Tensor | None
    world = World(torch.device("cpu"))  # the ranks that share the work

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"] if group["muon"] else ():
                if parameter.grad is not None:
                    alike[parameter.shape].append(parameter)
            for parameters in alike.values():
                self._step_together(parameters, group["lr"], group["weight_decay"])
        super().step()

    def _step_together(self, parameters: list[Tensor], lr: float, decay: float) -> None:
        goes_ahead = 1 - self.found_inf
        directions = torch.stack([self._direction(parameter, goes_ahead) for parameter in parameters])
        matrices = directions.flatten(2)
        if matrices.shape[1] == 3 * matrices.shape[2]:  # queries, keys and values in one
            matrices = matrices.unflatten(1, (3, -1)).flatten(0, 1)
        size = _STEP_SIZE * math.sqrt(max(1, matrices.shape[1] / matrices.shape[2]))
        for parameter, step in zip(
            parameters, self._orthogonalised_together(matrices).reshape_as(directions), strict=True
        ):
            if isinstance(parameter, DTensor):
                step = distribute_tensor(step, parameter.device_mesh, parameter.placements, src_data_rank=None)
            own_part(parameter).mul_(1 - goes_ahead * (lr * decay)).addcmul_(
                own_part(step), goes_ahead, value=-lr * size
            )

    def _orthogonalised_together(self, matrices: Tensor) -> Tensor:
        """Every rank has the same matrices, so each takes a few, and they exchange the results."""
        shares = split_evenly(range(len(matrices)), self.world.size)
        own = shares[self.world.rank]
        results = orthogonalised(matrices[own.start : own.stop])
        if len(matrices) >= self.world.size:
            return self.world.gather_rows(results, list(map(len, shares)))
        together = torch.zeros_like(matrices)  # gathering would need room for a matrix from every rank
        together[own.start : own.stop] = results
        return self.world.sum(together)

    def _direction(self, parameter: Tensor, goes_ahead: Tensor) -> Tensor:
        """Nesterov's, whole. It takes the gradient away, so that AdamW passes the parameter by."""
        direction, parameter.grad = parameter.grad, None
        assert direction is not None
        if not (state := self.state[parameter]):
            state["momentum"] = torch.zeros_like(parameter)
        gradient, momentum = own_part(direction), own_part(state["momentum"])
        if self.grad_scale is not None:
            gradient.div_(self.grad_scale)
        momentum.lerp_(gradient.masked_fill_(goes_ahead == 0, 0), goes_ahead * (1 - _MOMENTUM))
        gradient.lerp_(momentum, _MOMENTUM)
        return whole_tensor(direction)


def orthogonalised(matrices: Tensor) -> Tensor:
    """A batch of them, by Newton-Schulz rounds: in bfloat16 on a GPU, since the result need only be rough."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(torch.bfloat16 if x.is_cuda else x.dtype)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if is_tall else x).to(matrices.dtype)
