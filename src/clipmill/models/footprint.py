"""How much memory a model takes in training, from a trial pass, if possible on the meta device."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.models.built_model import Skeleton
from clipmill.models.factory import build_skeleton
from clipmill.options.common import ModelOptions
from clipmill.towers.freeze import freeze_and_adapt

_ORDINARY_TOKEN = 3
_QUICKER_ON_THE_CPU = 1_000_000  # parameters


class Footprint(NamedTuple):
    parameters: int
    trainable: int
    embedding_width: int
    input_values: int  # in one picture
    # Bytes that one sample keeps for the backward pass in float32, with a caption that fills the context.
    kept: int
    kept_if_recomputed: int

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
    model, picture, context = skeleton.model, (3, *skeleton.image_size), skeleton.context_length
    tokens = torch.full((2, context), _ORDINARY_TOKEN, device=device)
    if isinstance(options, TrainConfig):
        freeze_and_adapt(model, options, skeleton.image_size, tokens)

    def encode(rows: int) -> Tensor:
        images = torch.zeros(rows, *picture, device=device)
        if hasattr(model, "text_decoder"):  # a captioner, or CoCa
            outputs = model(images, tokens[:rows])
            return outputs if isinstance(outputs, Tensor) else outputs["text_features"]
        model.encode_image(images)
        return model.encode_text(tokens[:rows])

    kept, width = _kept_bytes(model, encode)
    with contextlib.suppress(AssertionError, NotImplementedError, ValueError):  # not every tower can
        model.set_grad_checkpointing()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return Footprint(parameters, trainable, width, math.prod(picture), kept, _kept_bytes(model, encode)[0])


def _kept_bytes(model: Any, encode: Callable[[int], Tensor], rows: int = 2) -> tuple[int, int]:
    """For each sample, and the embedding's width."""
    weights = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        width = encode(rows).shape[-1]
    return sum(storages[key].nbytes() for key in storages.keys() - set(map(id, weights))) // rows, width
