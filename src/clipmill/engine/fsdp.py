"""Sharding an objective's parameters, gradients and optimizer state across the ranks, with FSDP2.

FSDP cannot shard a scalar, so every rank keeps those, and their gradients are averaged here.
"""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from clipmill.contracts import Objective, ParameterGroup
from clipmill.distributed import World
from clipmill.options.execution import ExecutionOptions

Model = TypeVar("Model", bound=nn.Module)
# It warns against changing an output in place, which the engine never does.
warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")


def shard(
    objective: Objective, groups: list[ParameterGroup], world: World, options: ExecutionOptions
) -> list[ParameterGroup]:
    """Replace the objective's parameters with shards. Returns the optimizer's groups with those."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in objective.named_parameters()}
    for parameter in objective.parameters():  # as DDP does
        world.copy_from_main(parameter.detach())
    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, world.device.type)
    offload = CPUOffloadPolicy() if options.fsdp_offload_cpu and world.device.type == "cuda" else OffloadPolicy()
    reshard = False if options.fsdp_no_reshard_after_forward else None
    for unit in (*objective.sharding_units(), objective):
        # A unit may borrow modules that have another parent too, through which FSDP would find them again.
        taken = {p for p in unit.parameters() if p.numel() == 1 or isinstance(p, DTensor)}
        sharded = fully_shard(
            unit, mesh=mesh, ignored_params=taken, reshard_after_forward=reshard, offload_policy=offload
        )
        sharded.set_force_sum_reduction_for_comms(dist.get_backend() == "gloo")  # which may lack averaging
    return [group | {"params": [objective.get_parameter(names[p]) for p in group["params"]]} for group in groups]


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole_tensor(tensor: Tensor) -> Tensor:
    """On the rank's device, even if the shards are offloaded."""
    return (
        cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
        if isinstance(tensor, DTensor)
        else tensor
    )


def is_sharded(objective: nn.Module) -> bool:
    return isinstance(objective, FSDPModule)


def average_unsharded_gradients(objective: nn.Module, world: World) -> None:
    for parameter in objective.parameters():
        if parameter.grad is not None and not isinstance(parameter, DTensor):
            world.sum(parameter.grad).div_(world.size)


def total_norm(gradients: Sequence[Tensor], world: World) -> Tensor:
    """The same on every rank, whether or not some gradients are shards."""
    norm = torch.nn.utils.get_total_norm([g for g in gradients if not isinstance(g, DTensor)])
    if shards := [g.to_local() for g in gradients if isinstance(g, DTensor)]:
        return (world.sum(torch.nn.utils.get_total_norm(shards).square().to(world.device)) + norm.square()).sqrt()
    return norm


class WholeCopy(Generic[Model]):
    """Makes a plain model of a sharded one's weights, which each rank may then call as often as it likes.

    Create this before the model is sharded. It holds no weights between calls.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._skeleton = _with_parameters(model, [parameter.to("meta") for parameter in model.parameters()])

    @torch.no_grad()
    def __call__(self, replacements: Mapping[str, Tensor]) -> Model:
        """Every rank calls this. Weights that are whole already are shared, not copied."""
        chosen = [replacements.get(name, parameter) for name, parameter in self._model.named_parameters()]
        whole = _with_parameters(self._skeleton, list(map(whole_tensor, chosen)))
        for name, buffer in whole.named_buffers():
            buffer.copy_(self._model.get_buffer(name))
        return whole


def _with_parameters(model: Model, weights: Sequence[Tensor]) -> Model:
    pairs = zip(model.parameters(), weights, strict=True)
    return copy.deepcopy(model, {id(old): nn.Parameter(new.detach(), requires_grad=False) for old, new in pairs})
