"""AdamW, with open_clip's choice of what decays."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from clipmill.engine.fsdp import own_part
from clipmill.errors import InputError


class AdamW(torch.optim.AdamW):
    """Gives its kernel the rank's own shards. DTensor would derive all their layouts again for every new rate."""

    def _init_group(self, group: dict[str, Any], *lists: list[Tensor]) -> bool:
        has_complex = super()._init_group(group, *lists)
        for tensors in lists:
            tensors[:] = map(own_part, tensors)
        return has_complex


def decay_groups(model: nn.Module, weight_decay: float, exclude: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Vectors and scalars do not decay, nor what a module declares exempt, nor what `exclude` matches."""
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for pattern in exclude:
        if not any(fnmatchcase(name, pattern) for name in parameters):
            raise InputError(f"--wd-exclude {pattern} matches no parameter. Names look like {list(parameters)[-1]}.")
    patterns = [*exclude]
    for path, module in model.named_modules():
        for method, before, after in (("", "", ""), ("_patterns", "", ""), ("_keywords", "*", "*")):
            declared: Sequence[str] = getattr(module, f"no_weight_decay{method}", tuple)()
            patterns += [f"{path}.{before}{name}{after}".removeprefix(".") for name in declared]
    decayed: list[Tensor] = []
    exempt: list[Tensor] = []
    for name, parameter in parameters.items():
        is_exempt = parameter.ndim < 2 or any(fnmatchcase(name, pattern) for pattern in patterns)
        (exempt if is_exempt else decayed).append(parameter)
    return [{"params": exempt, "weight_decay": 0.0}, {"params": decayed, "weight_decay": weight_decay}]


def with_lr_scales(groups: list[dict[str, Any]], shares: Mapping[Tensor, float]) -> list[dict[str, Any]]:
    """Split the groups, so that each parameter gets its share of the scheduled rate."""
    return [
        group | {"params": [p for p in group["params"] if shares.get(p, 1) == share], "rate_share": share}
        for group in groups
        for share in dict.fromkeys(shares.get(parameter, 1) for parameter in group["params"])
    ]


def step_unless(optimizer: torch.optim.Optimizer, lr: float, *, skip: Tensor, divisor: Tensor | None) -> None:
    """Divide the gradients and update, or do nothing, without the host learning which."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("rate_share", 1)
    # The two attributes are how torch's GradScaler talks to a fused optimizer.
    vars(optimizer).update(found_inf=skip.float(), grad_scale=None if divisor is None else divisor.float())
    optimizer.step()
