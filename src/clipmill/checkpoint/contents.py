"""What a checkpoint holds, and moving it into and out of a `TrainState`."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from clipmill.checkpoint.download import LocalCopy
from clipmill.checkpoint.sharded import Moments, read_moments
from clipmill.contracts import Average, TrainState
from clipmill.distributed import World
from clipmill.storage.urls import Place
from clipmill.towers.lora import merge_adapters, stock_name

FORMAT_VERSION = 1
AVERAGED_WEIGHTS = "state_dict_ema"
_UNMERGED = "_unmerged"  # after the key of some weights: their adapters, and what those adapt


@dataclass(frozen=True)
class RunFacts:
    """The part of a checkpoint that does not change during a launch."""

    config: dict[str, Any]  # the resolved options
    model: dict[str, Any]  # architecture, preprocessing and tokenizer
    data: dict[str, Any]  # fingerprint and counts
    batch: dict[str, int]  # the split among ranks and micro-batches
    origin: str | None  # the file that --resume last started this run from
    start_digest: str | None = None  # of the weights before step 1


@dataclass(frozen=True)
class Checkpoint:
    path: Place
    contents: dict[str, Any]  # its tensors are mapped from the file, so opening is cheap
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

    def restore(self, state: TrainState) -> None:
        """Into any layout, whichever one it was saved from."""
        parameters = dict(state.model.named_parameters(remove_duplicate=False))
        weights = self._as_trained("state_dict")
        shards = {name: _placed_like(p, weights[name]) for name, p in parameters.items() if isinstance(p, DTensor)}
        state.model.load_state_dict(weights | shards)
        state.guard.load_state_dict(self.contents["guard"])
        state.step, state.damaged_samples = self.step, self.contents["damaged_samples"]
        if state.average:
            self._restore_average(state.average)
        # Moments are stored by name and the groups come from the options, so either may be rearranged.
        if "optimizer_state" in self.contents:
            moments = {
                name: {kind: _placed_like(parameters[name], moment) for kind, moment in stored.items()}
                for name, stored in self.contents["optimizer_state"].items()
            }
        else:
            moments = read_moments(self.local.path, parameters)
        state.optimizer.state.update(
            {parameters[name]: each for name, each in moments.items() if parameters[name].requires_grad}
        )

    def _as_trained(self, key: str) -> dict[str, Tensor]:
        unmerged = self.contents.get(key + _UNMERGED, {})
        adapted = set(map(stock_name, unmerged))
        return {name: tensor for name, tensor in self.contents[key].items() if name not in adapted} | unmerged

    def _restore_average(self, average: Average) -> None:
        """If none was kept so far, it begins here."""
        stored = self._as_trained(AVERAGED_WEIGHTS if AVERAGED_WEIGHTS in self.contents else "state_dict")
        for name, weight in average.weights.items():
            weight.copy_(_placed_like(weight, stored[name]))
        average.mass.fill_(self.contents.get("ema_mass", 0.0))


@dataclass(frozen=True)
class Snapshot:
    """The state after a step, in host memory that training does not touch."""

    step: int
    contents: dict[str, Any]  # empty but on the main rank
    parameter_names: list[str]
    sharded_moments: Moments | None  # this rank's part, if the checkpoint is to be a folder


def capture(state: TrainState, facts: RunFacts, world: World, *, sharded: bool) -> Snapshot:
    """Every rank calls this."""
    parameters, weights = dict(state.model.named_parameters()), _whole_on_main(state.model.state_dict(), world)
    live = state.optimizer.state if sharded or world.is_main else {}
    moments = {name: _host_copy(live[parameter]) for name, parameter in parameters.items() if parameter in live}
    contents = {
        "clipmill_format": FORMAT_VERSION,
        "step": state.step,
        "samples_seen": state.step * facts.batch["global_size"],
        "damaged_samples": state.damaged_samples,
        **_for_any_reader("state_dict", weights),
        **_capture_average(state, weights, world),
        **({} if sharded else {"optimizer_state": moments}),
        "guard": _host_copy(state.guard.state_dict()),
        "run": asdict(facts),
    }
    return Snapshot(
        state.step, contents if world.is_main else {}, list(map(stock_name, parameters)), moments if sharded else None
    )


def _capture_average(state: TrainState, weights: dict[str, Tensor], world: World) -> dict[str, Any]:
    """Buffers and frozen parameters are the tensors in `weights`, so the file holds them once."""
    if state.average is None:
        return {}
    averaged = _whole_on_main(state.average.weights, world)
    first_names = {parameter: name for name, parameter in state.model.named_parameters()}
    aliases = {name: first_names[parameter] for name, parameter in state.model.named_parameters(remove_duplicate=False)}
    whole = {name: averaged.get(aliases.get(name, name), weight) for name, weight in weights.items()}
    return {**_for_any_reader(AVERAGED_WEIGHTS, whole), "ema_mass": state.average.mass.item()}


def _for_any_reader(key: str, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Under the stock model's names, with adapters merged in. Resuming needs them apart."""
    merged, unmerged = merge_adapters(weights)
    return {key: merged} | ({key + _UNMERGED: unmerged} if unmerged else {})


def _whole_on_main(tensors: dict[str, Tensor], world: World) -> dict[str, Tensor]:
    copies = {}
    for name, tensor in tensors.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if world.is_main:
            copies[name] = whole.to("cpu", copy=True)
    return copies


def _host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def _placed_like(parameter: Tensor, whole: Tensor) -> Tensor:
    tensor = whole.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor) and whole.ndim:
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor
