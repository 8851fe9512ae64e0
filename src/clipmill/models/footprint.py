"""How much memory a model takes in training, from a trial pass, if possible on the meta device."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clipmill.errors import InputError
from clipmill.models.built_model import Skeleton
from clipmill.models.factory import build_skeleton
from clipmill.options.common import CommonOptions, ModelOptions
from clipmill.towers.adapters import stock_towers
from clipmill.towers.freeze import freeze_and_adapt

_ORDINARY_TOKEN = 3
_ROWS = 2  # as many as a tower has example images
_QUICKER_ON_THE_CPU = 1_000_000  # parameters


class Footprint(NamedTuple):
    parameters: int
    trainable: int
    embedding_width: int
    input_values: int  # in one picture
    # Bytes that one sample keeps for the backward pass in float32, with a caption that fills the context.
    kept: int
    kept_if_recomputed: int
    teacher: "Footprint | None" = None  # a frozen model that runs beside it

    def enlarged(self, input_values: int) -> "Footprint":
        """For samples of another size. Fused attention keeps no more than the other layers do."""
        kept, recomputed = (each * input_values // self.input_values for each in (self.kept, self.kept_if_recomputed))
        return self._replace(input_values=input_values, kept=kept, kept_if_recomputed=recomputed)


def measure_footprint(
    options: ModelOptions, cache_dir: str | None, own_skeleton: Callable[[str], Skeleton] | None = None
) -> Footprint:
    """If the options are a run's, what they freeze is frozen. `own_skeleton` builds a recipe's model on a device."""
    skeleton_on = own_skeleton or (lambda device: build_skeleton(options, device, cache_dir))
    with contextlib.suppress(RuntimeError, NotImplementedError, InputError):  # some models' code looks at values
        skeleton = skeleton_on("meta")
        if sum(parameter.numel() for parameter in skeleton.model.parameters()) > _QUICKER_ON_THE_CPU:
            return _measure(skeleton, "meta", options)
    with torch.random.fork_rng(devices=[]):
        return _measure(skeleton_on("cpu"), "cpu", options)


def _measure(skeleton: Skeleton, device: str, options: ModelOptions) -> Footprint:
    model = skeleton.model
    tokens = torch.full((_ROWS, skeleton.context_length), _ORDINARY_TOKEN, device=device)
    with torch.device(device):
        towers = stock_towers(model, {"size": skeleton.image_size, "mean": [0.0], "std": [1.0]}, tokens)
    if isinstance(options, CommonOptions):
        freeze_and_adapt(model, towers, options)

    def encode() -> Tensor:
        if skeleton.has_decoder:
            outputs = model(torch.zeros(_ROWS, 3, *skeleton.image_size, device=device), tokens)
            return outputs if isinstance(outputs, Tensor) else outputs["text_features"]
        *_, features = (tower.encode(tower.collate(tower.examples())) for tower in towers.values())
        return features

    kept, width = _kept_bytes(model, encode)
    with contextlib.suppress(AssertionError, NotImplementedError, ValueError):  # not every tower can
        model.set_grad_checkpointing()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return Footprint(
        parameters, trainable, width, 3 * math.prod(skeleton.image_size), kept, _kept_bytes(model, encode)[0]
    )


def _kept_bytes(model: nn.Module, encode: Callable[[], Tensor]) -> tuple[int, int]:
    """For each sample, and the embedding's width."""
    weights = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        width = encode().shape[-1]
    return sum(storages[key].nbytes() for key in storages.keys() - set(map(id, weights))) // _ROWS, width
