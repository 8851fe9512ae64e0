"""The optimizer and its parameter groups, with open_clip's choice of what gets weight decay."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from clipmill.contracts import ParameterGroup
from clipmill.distributed import World
from clipmill.engine.library_optimizers import LibraryOptimizer, is_from_a_library
from clipmill.engine.muon import MuonWithAdamW
from clipmill.errors import InputError
from clipmill.options.base import resolved
from clipmill.options.optimization import OptimizerOptions
from clipmill.torch_private import AdamW


def decay_groups(model: nn.Module, weight_decay: float, exclude: Sequence[str] = ()) -> list[ParameterGroup]:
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
        if parameter.ndim < 2 or any(fnmatchcase(name, pattern) for pattern in patterns):
            exempt.append(parameter)
        else:
            decayed.append(parameter)
    return [{"params": exempt, "weight_decay": 0.0}, {"params": decayed, "weight_decay": weight_decay}]


def with_lr_scales(groups: list[ParameterGroup], scales: Mapping[Tensor, float]) -> list[ParameterGroup]:
    """Split the groups, so that each parameter gets its own multiple of the scheduled learning rate."""
    return [
        group | {"params": [p for p in group["params"] if scales.get(p, 1) == scale], "rate_share": scale}
        for group in groups
        for scale in dict.fromkeys(scales.get(parameter, 1) for parameter in group["params"])
    ]


def with_fallback(groups: list[ParameterGroup], model: nn.Module, patterns: Sequence[str]) -> list[ParameterGroup]:
    """Split the groups, so that timm's Muon leaves the parameters that match to its AdamW."""
    matched: set[Tensor] = set()
    for pattern in patterns:
        if not (found := {parameter for name, parameter in model.named_parameters() if fnmatchcase(name, pattern)}):
            raise InputError(f"--opt-fallback-list {pattern} matches no parameter. --debug lists them.")
        matched |= found
    return [
        group | {"params": [p for p in group["params"] if (p in matched) == is_matched], "use_fallback": is_matched}
        for group in groups
        for is_matched in (False, True)
    ]


def describe_optimizer(options: OptimizerOptions) -> tuple[str, str]:
    """Its name and its settings, for the summary."""
    name = {"adamw": "AdamW", "muon": "Muon and AdamW"}.get(options.opt, options.opt)
    settings = [
        *([f"betas {options.beta1:g} and {options.beta2:g}"] if options.beta2 is not None else []),
        *([f"eps {options.eps:g}"] if options.eps else []),
        *([f"momentum {options.momentum:g}"] if options.momentum is not None else []),
        *(f"{key}={value}" for key, value in options.opt_kwargs.items()),
    ]
    return name, ", ".join([*settings, f"decay {options.wd:g}"])


def step_unless(optimizer: torch.optim.Optimizer, lr: float, *, skip: Tensor, divisor: Tensor | None) -> None:
    """Divide the gradients and update, or do nothing, without the host learning which."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("rate_share", 1)
    if any(p.device.type == "cpu" for group in optimizer.param_groups for p in group["params"]):
        skip, divisor = skip.cpu(), None if divisor is None else divisor.cpu()  # torch would not wait for the copy
    # The two attributes are how torch's GradScaler talks to a fused optimizer.
    vars(optimizer).update(found_inf=skip.float(), grad_scale=None if divisor is None else divisor.float())
    optimizer.step()


def create_optimizer(groups: list[ParameterGroup], options: OptimizerOptions, world: World) -> torch.optim.Optimizer:
    if is_from_a_library(options):
        return LibraryOptimizer(groups, options)
    kind = MuonWithAdamW if options.opt == "muon" else AdamW
    optimizer = kind(groups, betas=(options.beta1, resolved(options.beta2)), eps=resolved(options.eps), fused=True)
    if isinstance(optimizer, MuonWithAdamW):
        optimizer.world = world
    return optimizer
