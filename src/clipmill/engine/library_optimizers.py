"""timm's optimizers, and torch's with `--opt-kwargs`, behind the interface of a fused one."""

from collections import defaultdict
from collections.abc import Mapping

import timm.optim
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from clipmill.contracts import Json, ParameterGroup
from clipmill.engine.fsdp import own_part
from clipmill.errors import InputError, did_you_mean, first_line
from clipmill.options.import_paths import guessed
from clipmill.options.optimization import TIMM, OptimizerOptions
from clipmill.terminal import log

# A checkpoint holds only tensors. These mark the kinds of state that are Python's numbers, or a whole group's.
_NUMBER, _OF_GROUP = ":number", "group:"
# Each number's update depends on no other number, so a rank can update its shard alone.
_ELEMENTWISE = {
    *("SGD", "SGDW", "Adam", "AdamW", "AdamWLegacy", "NAdam", "NAdamW", "NAdamLegacy", "RAdam", "RAdamLegacy"),
    *("Adamax", "AdaBelief", "Adadelta", "Adagrad", "Adan", "Adopt", "LaProp", "Lion", "RMSprop", "RMSpropTF"),
}
_State = defaultdict[Tensor, dict[str, Tensor]]
_TRIAL_SHAPES, _TRIAL_STEPS = ((32, 32), (32,)), 4


def is_from_a_library(options: OptimizerOptions) -> bool:
    return options.opt not in ("adamw", "muon") or bool(options.opt_kwargs)


class LibraryOptimizer(torch.optim.Optimizer):
    """Heeds `found_inf`, for which the host must wait, and `grad_scale`. Its `state` is all tensors, and complete."""

    found_inf: Tensor
    grad_scale: Tensor | None
    _state: _State | None  # None while the inner optimizer has a newer one

    def __init__(self, groups: list[ParameterGroup], options: OptimizerOptions) -> None:
        super().__init__([group for group in groups if group["params"]], {})
        self._parts: dict[Tensor, Tensor] = {
            p: nn.Parameter(own_part(p.detach())) if isinstance(p, DTensor) else p
            for group in self.param_groups
            for p in group["params"]
        }
        own = [group | {"params": [self._parts[p] for p in group["params"]]} for group in self.param_groups]
        self.inner = _create(own, options)

    @property
    def state(self) -> _State:
        """What is changed here holds for the next step."""
        if self._state is None:
            self._state = defaultdict(dict)
            for ours, theirs in zip(self.param_groups, self.inner.param_groups, strict=True):
                for parameter in ours["params"]:
                    if state := self.inner.state.get(self._parts[parameter]):
                        tensors = as_tensors(state, theirs)
                        self._state[parameter] = {kind: _as_shard(each, parameter) for kind, each in tensors.items()}
        return self._state

    @state.setter
    def state(self, state: _State) -> None:
        self._state = state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if self.found_inf:
            return
        for ours, theirs in zip(self.param_groups, self.inner.param_groups, strict=True):
            theirs["lr"] = ours["lr"]
            for parameter in ours["params"]:
                part = self._parts[parameter]
                if part is not parameter:  # FSDP may have moved the shard
                    part.data = own_part(parameter.detach())
                    part.grad = None if parameter.grad is None else own_part(parameter.grad)
                if part.grad is not None and self.grad_scale is not None:
                    part.grad.div_(self.grad_scale)
                if self._state and parameter in self._state:
                    self._hand_over(self._state[parameter], part, theirs)
        self._state = None
        self.inner.step()
        self.inner.zero_grad()

    def _hand_over(self, state: Mapping[str, Tensor], part: Tensor, group: Json) -> None:
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for kind, tensor in state.items():
            name, home = plain_kind(kind), group if kind.startswith(_OF_GROUP) else self.inner.state[part]
            if kind.endswith(_NUMBER):
                home[name.removeprefix(_OF_GROUP)] = tensor.item()
            else:
                is_on_host = counts_on_host and name.endswith("step")
                home[name.removeprefix(_OF_GROUP)] = tensor.cpu() if is_on_host else own_part(tensor)


def as_tensors(state: Json, group: Json) -> dict[str, Tensor]:
    """A parameter's state, with the step count that LAMB and Adan keep in its group."""
    tensors = {}
    for kind, value in (state | {f"{_OF_GROUP}step": group.get("step")}).items():
        if isinstance(value, Tensor):
            tensors[kind] = value
        elif isinstance(value, int | float):
            tensors[kind + _NUMBER] = torch.tensor(
                value, dtype=torch.int64 if isinstance(value, int) else torch.float64
            )
        elif value is not None:
            raise TypeError(f"its state has a {type(value).__name__}, which a checkpoint cannot hold")
    return tensors


def plain_kind(kind: str) -> str:
    return kind.removesuffix(_NUMBER)


def check_optimizer(options: OptimizerOptions, *, is_sharded: bool) -> None:
    """Before anything is built: it must take its arguments, and resume exactly."""
    if not is_from_a_library(options):
        return
    if options.opt.startswith(TIMM):
        _check_timm_name(options)
    whole, resumed = try_optimizer(options), try_optimizer(options, is_interrupted=True)
    if not all(map(torch.equal, whole.param_groups[0]["params"], resumed.param_groups[0]["params"])):
        raise InputError(
            f"--opt {options.opt} has a state that cannot be saved in a checkpoint. Choose another optimizer."
        )
    inner = whole.inner
    if is_sharded and (type(inner).__name__ not in _ELEMENTWISE or inner.defaults.get("caution")):
        raise InputError(
            f"--opt {options.opt} would be wrong under --fsdp: it looks at whole tensors, and a rank has only shards. "
            "Remove --fsdp, or choose an optimizer such as adamw, muon or timm/lion."
        )


def try_optimizer(options: OptimizerOptions, *, is_interrupted: bool = False) -> LibraryOptimizer:
    """After a few steps on a matrix and a vector."""
    draws = torch.Generator().manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape, generator=draws)) for shape in _TRIAL_SHAPES]

    def create() -> LibraryOptimizer:
        return LibraryOptimizer([{"params": parameters, "weight_decay": options.wd, "lr": 0.01}], options)

    try:
        optimizer = create()
        for _ in range(_TRIAL_STEPS):
            state = optimizer.state
            if is_interrupted:
                optimizer = create()
                optimizer.state.update(state)
            for parameter in parameters:
                parameter.grad = torch.randn(parameter.shape, generator=draws)
            optimizer.found_inf, optimizer.grad_scale = torch.zeros(()), None
            optimizer.step()
    except (TypeError, ValueError, RuntimeError, AssertionError, ImportError, IndexError) as error:
        cure = "Check --opt-kwargs" if options.opt_kwargs else "Choose another optimizer"
        raise InputError(f"Cannot train with --opt {options.opt}: {first_line(error).rstrip('.')}. {cure}.") from None
    return optimizer


def _check_timm_name(options: OptimizerOptions) -> None:
    name, known = options.opt.removeprefix(TIMM), list(map(str, timm.optim.list_optimizers()))
    if name not in known:
        hint = did_you_mean(name, known)
        raise InputError(f"--opt {name} is not adamw, nadamw, muon or in `timm.optim.list_optimizers()`.{hint}")
    info = timm.optim.get_optimizer_info(name)
    if info.second_order:
        raise InputError(f"--opt {options.opt} needs second-order gradients, which clipmill lacks. Choose another.")
    if name.startswith("kron"):  # a trial would take minutes to compile
        raise InputError(
            f"--opt {options.opt} has a random state that cannot be saved in a checkpoint. Choose another."
        )
    taken = {"momentum": info.has_momentum, "eps": info.has_eps, "beta2": info.has_betas}
    for option in (option for option, is_taken in taken.items() if getattr(options, option) and not is_taken):
        log.info(f"note: --{option} has no effect with --opt {options.opt}.")
    if options.opt_fallback_list and "muon" not in name:
        log.info(f"note: --opt-fallback-list has no effect with --opt {options.opt}.")


def _create(groups: list[ParameterGroup], options: OptimizerOptions) -> torch.optim.Optimizer:
    """With the arguments that open_clip gives it."""
    betas = None if options.beta2 is None else (options.beta1, options.beta2)
    given = {"lr": options.lr, "betas": betas, "eps": options.eps}
    if options.opt.startswith(TIMM):
        given |= {"weight_decay": options.wd, "momentum": options.momentum}
    settings: Json = {name: value for name, value in given.items() if value is not None}
    settings |= {name: guessed(value) for name, value in options.opt_kwargs.items()}
    if options.opt.startswith(TIMM):
        return timm.optim.create_optimizer_v2(groups, options.opt.removeprefix(TIMM), **settings)
    if options.opt == "nadamw":
        settings.setdefault("decoupled_weight_decay", True)
        return torch.optim.NAdam(groups, **settings)
    return torch.optim.AdamW(groups, **settings)


def _as_shard(tensor: Tensor, parameter: Tensor) -> Tensor:
    if not (isinstance(parameter, DTensor) and tensor.ndim):
        return tensor
    layout = parameter.device_mesh, parameter.placements
    return DTensor.from_local(tensor, *layout, shape=parameter.shape, stride=parameter.stride()).to(tensor.device)
