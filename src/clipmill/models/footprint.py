"""How much memory a model takes in training, from a trial pass, if possible on the meta device."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clipmill.errors import InputError
from clipmill.models.built_model import Skeleton
from clipmill.models.factory import build_skeleton
from clipmill.models.trial_pass import TRIAL_ROWS, TrialPass
from clipmill.options.common import CommonOptions
from clipmill.options.model import ModelOptions
from clipmill.towers.adapters import stock_towers
from clipmill.towers.fast_paths import unchecked_fast_path
from clipmill.towers.freeze import freeze_and_adapt
from clipmill.towers.text_batches import pack_captions
from clipmill.towers.tower import NotExactError, Tower

_ORDINARY_TOKEN = 3
_QUICKER_ON_THE_CPU = 1_000_000  # parameters


class Activations(NamedTuple):
    """Of one tower in bytes, with captions that fill the context."""

    kept: int  # by one sample for the backward pass
    kept_if_recomputed: int
    kept_by_a_block: int  # which holds it for a moment when it is recomputed
    largest: int  # the largest tensor of one sample
    frozen_prefix: int  # the output of its frozen blocks for one sample, if others follow that train
    cast_weights: int  # the low-precision copies that one forward pass makes


class Footprint(NamedTuple):
    parameters: int
    trainable: int
    largest_trainable: int
    embedding_width: int
    input_values: int  # in one image
    towers: tuple[Activations, ...]  # the image tower first; or one entry for a model with a decoder
    teacher: "Footprint | None" = None  # a frozen model that runs beside it
    is_separable: bool = False  # if so, only one micro-batch at a time has a graph in the image tower
    most_alike: int = 0  # the values in those of the blocks' trainable parameters that share a shape

    def enlarged(self, input_values: int) -> "Footprint":
        """For the image tower alone, on samples of another size. Fused attention keeps no more than other layers."""
        *per_sample, cast_weights = self.towers[0]
        scaled = [each * input_values // self.input_values for each in per_sample]
        return self._replace(input_values=input_values, towers=(Activations._make([*scaled, cast_weights]),))


def measure_footprint(
    options: ModelOptions,
    cache_dir: str | None,
    own_skeleton: Callable[[str], Skeleton] | None = None,
    device_type: str = "cpu",
) -> Footprint:
    """If the options are a run's, they set the precision and what is frozen. `own_skeleton` builds a recipe's model."""
    skeleton_on = own_skeleton or (lambda device: build_skeleton(options, device, cache_dir))
    with contextlib.suppress(RuntimeError, NotImplementedError, InputError):  # some models' code looks at values
        skeleton = skeleton_on("meta")
        if sum(parameter.numel() for parameter in skeleton.model.parameters()) > _QUICKER_ON_THE_CPU:
            return _measure(skeleton, "meta", options, device_type)
    with torch.random.fork_rng(devices=[]):
        return _measure(skeleton_on("cpu"), "cpu", options, device_type)


def _measure(skeleton: Skeleton, device: str, options: ModelOptions, device_type: str) -> Footprint:
    model, run = skeleton.model, options if isinstance(options, CommonOptions) else None
    tokens = torch.full((TRIAL_ROWS, skeleton.context_length), _ORDINARY_TOKEN)
    tokens[:, 0] = torch.arange(TRIAL_ROWS)
    tokens[:, -1] += 1  # so that nothing looks like a repeat or like padding
    with torch.device(device):
        towers = stock_towers(model, skeleton.preprocess, tokens)
    if run:
        freeze_and_adapt(model, towers, run)

    def forward_passes() -> Iterator[Callable[[], Tensor]]:
        if skeleton.has_decoder:
            images = torch.zeros(TRIAL_ROWS, 3, *skeleton.image_size, device=device)
            yield lambda: _text_output(model(images, tokens.to(device)))
            return
        for side, stock in towers.items():
            tower: Tower = stock
            if run and run.fast_towers:
                with contextlib.suppress(NotExactError):
                    tower = unchecked_fast_path(side, stock)
            collate = tower.collate
            if isinstance(collate, partial) and collate.func is pack_captions:
                collate = partial(pack_captions, end_token=None)  # these tokens have no end, but their last is highest
            yield partial(tower.encode, stock.example_batch(collate))

    def trials() -> list[TrialPass]:
        is_low = run is not None and run.precision != "fp32"
        return [TrialPass(model, is_low=is_low, is_cuda=device_type == "cuda").watch(each) for each in forward_passes()]

    plain = trials()
    with contextlib.suppress(AssertionError, NotImplementedError, ValueError):  # not every tower can
        model.set_grad_checkpointing()
    depths = [max(1, sum(map(_trains, tower.blocks()))) for tower in towers.values()]
    activations = tuple(
        Activations(
            each.kept, recomputing.kept, each.kept // depth, each.largest, each.frozen_prefix, each.cast_weights
        )
        for each, recomputing, depth in zip(plain, trials(), depths, strict=False)
    )
    trainable = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    parameters = sum(parameter.numel() for parameter in model.parameters())
    input_values = 3 * math.prod(skeleton.image_size)
    sizes = parameters, sum(trainable), max(trainable, default=0), plain[-1].width, input_values
    blocks = [block for tower in towers.values() for block in tower.blocks()]
    shapes = Counter(each.shape for block in blocks for each in block.parameters() if each.requires_grad)
    most_alike = max((count * shape.numel() for shape, count in shapes.items()), default=0)
    return Footprint(*sizes, activations, most_alike=most_alike)


def _trains(block: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in block.parameters())


def _text_output(outputs: Tensor | Mapping[str, Tensor]) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs["text_features"]
