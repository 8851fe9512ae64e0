"""What a checkpoint holds, and moving it into and out of a `TrainState`."""

from dataclasses import asdict, dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from clipmill.checkpoint.download import LocalCopy
from clipmill.checkpoint.sharded import Moments, read_moments
from clipmill.config.course import Course
from clipmill.contracts import RECIPE_PREFIX, Json, MovingAverage, TrainState
from clipmill.distributed import World
from clipmill.errors import InputError, listing
from clipmill.models.resize import (
    Change,
    judge_saved_text,
    position_tables,
    refuse_other_shapes,
    resize_moments,
    resize_weights,
)
from clipmill.options.base import RawOptions
from clipmill.storage.urls import Place
from clipmill.terminal import log
from clipmill.towers.lora import merge_adapters, stock_name

FORMAT_VERSION = 2
_WITHOUT_A_COURSE = 1  # the version of a checkpoint that earlier releases can resume
EMA_WEIGHTS = "state_dict_ema"
_BIAS = "logit_bias"
_UNMERGED = "_unmerged"  # after the key of some weights: their adapters, and what those adapt
_OF_RECIPE = "_recipe"  # likewise: the weights that the recipe has beside the model


@dataclass(frozen=True)
class RunFacts:
    """The part of a checkpoint that does not change during a launch."""

    config: RawOptions  # the resolved options
    model: Json  # architecture, preprocessing and tokenizer
    data: Json  # fingerprint and counts
    batch: Json  # the split among ranks and micro-batches
    origin: str | None  # the file that --resume last started this run from
    start_digest: str | None = None  # of the weights before step 1
    course: Json | None = None  # of a run that has changed on the way


@dataclass(frozen=True)
class Checkpoint:
    path: Place
    contents: Json  # its tensors are mapped from the file, so opening is cheap
    local: LocalCopy

    @property
    def can_resume(self) -> bool:
        """Not if this is the weights of a sharded checkpoint, without their folder."""
        return "optimizer_state" in self.contents or self.local.path.is_dir()

    @property
    def step(self) -> int:
        return self.contents["step"]

    @property
    def facts(self) -> RunFacts:
        return RunFacts(**self.contents["run"])

    def restore(self, state: TrainState, change: Change | None = None) -> None:
        """Into any layout, whichever one it was saved from.

        After a `change`, the model may have other sizes, and may have gained or lost a logit bias.
        """
        model, parameters = state.weights.model, state.weights.parameters(remove_duplicate=False)
        weights = self._fitted("state_dict", model, change)
        shards = {name for name in weights if isinstance(parameters.get(name), DTensor)}
        model.load_state_dict(weights | {n: _placed_like(parameters[n], weights[n]) for n in shards})
        self._restore_recipe_weights(state.weights.of_recipe(), may_drop=change is not None)
        state.loss_scaler.load_state_dict(self.contents["guard"])
        state.step, state.damaged_samples = self.step, self.contents["damaged_samples"]
        if state.ema:
            self._restore_ema(state.ema, model, change)
        # Moments are stored by name and the groups come from the options, so either may be rearranged.
        saved = self._as_trained("state_dict")
        if "optimizer_state" in self.contents:
            moments = self.contents["optimizer_state"]
        else:  # each rank reads its own part, but the whole of a table that may be resized
            whole = saved.keys() & position_tables(model) if change else ()
            moments = read_moments(self.local.path, parameters | {name: saved[name] for name in whole})
        if change:
            judge_saved_text(model, saved, change)
            moments = resize_moments(model, moments, saved, change)
        restore_moments(state, moments)

    def recipe_weights(self, key: str = "state_dict") -> dict[str, Tensor]:
        """What the recipe trained beside the model, under the names that its objective gives them."""
        return self.contents.get(key + _OF_RECIPE, {})

    @torch.no_grad()
    def _restore_recipe_weights(self, live: dict[str, Tensor], *, may_drop: bool) -> None:
        """Any that the checkpoint lacks keep their initial values."""
        if new := [name for name in live if name.removeprefix(RECIPE_PREFIX) not in self.recipe_weights()]:
            log.warning(f"{self.path} lacks these weights of the recipe, so they are initialized again:{listing(new)}")
        for name, stored in self.recipe_weights().items():
            tensor = live.get(RECIPE_PREFIX + name)
            if tensor is None and may_drop:
                continue
            if tensor is None or tensor.shape != stored.shape:
                raise InputError(
                    f"Cannot resume {self.path}: its recipe had a {name} of shape {list(stored.shape)}, and now does "
                    "not. Undo the change to the recipe or its options, or give a new --name."
                )
            tensor.copy_(_placed_like(tensor, stored))

    def _as_trained(self, key: str) -> dict[str, Tensor]:
        unmerged = self.contents.get(key + _UNMERGED, {})
        adapted = set(map(stock_name, unmerged))
        return {name: tensor for name, tensor in self.contents[key].items() if name not in adapted} | unmerged

    def _fitted(self, key: str, model: nn.Module, change: Change | None) -> dict[str, Tensor]:
        if change is None:
            return self._as_trained(key)
        weights = resize_weights(model, self._as_trained(key), change)
        refuse_other_shapes(model, weights, str(self.path))
        biases = {name: bias for name, bias in model.state_dict().items() if name.endswith(_BIAS)}
        return biases | {name: each for name, each in weights.items() if name in biases or not name.endswith(_BIAS)}

    def _restore_ema(self, ema: MovingAverage, model: nn.Module, change: Change | None) -> None:
        """If none was kept so far, it begins here."""
        key = EMA_WEIGHTS if EMA_WEIGHTS in self.contents else "state_dict"
        stored = self._fitted(key, model, change) | {
            RECIPE_PREFIX + name: t for name, t in self.recipe_weights(key).items()
        }
        for name in ema.weights.keys() & stored.keys():
            ema.weights[name].copy_(_placed_like(ema.weights[name], stored[name]))
        ema.mass.fill_(self.contents.get("ema_mass", 0.0))


@dataclass(frozen=True)
class Snapshot:
    """The state after a step, in host memory that training does not touch."""

    step: int
    contents: Json  # empty but on the main rank
    parameter_names: list[str]
    sharded_moments: Moments | None  # this rank's part, if the checkpoint is to be a folder


def capture(state: TrainState, facts: RunFacts, world: World, *, sharded: bool) -> Snapshot:
    """Every rank calls this."""
    parameters = state.weights.parameters()
    weights = _whole_on_main(state.weights.state_dict(), world)
    live = state.optimizer.state if sharded or world.is_main else {}
    moments = {name: _host_copy(live[parameter]) for name, parameter in parameters.items() if parameter in live}
    phase = Course.model_validate(facts.course).phase_at(state.step) if facts.course else None
    contents = {
        "clipmill_format": FORMAT_VERSION if facts.course else _WITHOUT_A_COURSE,
        "step": state.step,
        "samples_seen": phase.samples_at(state.step) if phase else state.step * facts.batch["global_size"],
        "damaged_samples": state.damaged_samples,
        **_for_any_reader("state_dict", weights),
        **_capture_ema(state, weights, world),
        **({} if sharded else {"optimizer_state": moments}),
        "guard": _host_copy(state.loss_scaler.state_dict()),
        "run": {name: value for name, value in asdict(facts).items() if name != "course" or value},
    }
    names = [stock_name(name) for name, _ in state.weights.model.named_parameters()]
    return Snapshot(state.step, contents if world.is_main else {}, names, moments if sharded else None)


def restore_moments(state: TrainState, moments: Moments) -> None:
    """For the parameters that train."""
    parameters = state.weights.parameters(remove_duplicate=False)
    for name, stored in moments.items():
        if name in parameters and (parameter := parameters[name]).requires_grad:
            state.optimizer.state[parameter] = {kind: _placed_like(parameter, each) for kind, each in stored.items()}


def _capture_ema(state: TrainState, weights: dict[str, Tensor], world: World) -> dict[str, object]:
    """Buffers and frozen parameters are the tensors in `weights`, so the file holds them once."""
    if state.ema is None:
        return {}
    averaged = _whole_on_main(state.ema.weights, world)
    first_names = {parameter: name for name, parameter in state.weights.parameters().items()}
    aliases = {name: first_names[p] for name, p in state.weights.parameters(remove_duplicate=False).items()}
    whole = {name: averaged.get(aliases.get(name, name), weight) for name, weight in weights.items()}
    return {**_for_any_reader(EMA_WEIGHTS, whole), "ema_mass": state.ema.mass.item()}


def _for_any_reader(key: str, weights: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """`key` has the stock model's weights, with adapters merged in. The rest lies apart, for resuming."""
    merged, unmerged = merge_adapters({name: t for name, t in weights.items() if not name.startswith(RECIPE_PREFIX)})
    own = {name.removeprefix(RECIPE_PREFIX): t for name, t in weights.items() if name.startswith(RECIPE_PREFIX)}
    parts = {key: merged, key + _UNMERGED: unmerged, key + _OF_RECIPE: own}
    return {name: part for name, part in parts.items() if part}


def _whole_on_main(tensors: dict[str, Tensor], world: World) -> dict[str, Tensor]:
    copies = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):  # it may be offloaded
            tensor = cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
        if world.is_main:
            copies[name] = tensor.to("cpu", copy=True)
    return copies


def _host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def _placed_like(parameter: Tensor, whole: Tensor) -> Tensor:
    if isinstance(whole, DTensor):  # it was read in place
        return whole
    tensor = whole.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor) and whole.ndim:
        shards = distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
        return shards.to(parameter.device)
    return tensor
