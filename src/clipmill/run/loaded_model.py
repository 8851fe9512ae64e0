"""`clipmill.load`, and the model that it returns."""

import os
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

import torch
from PIL import Image
from torch import Tensor

from clipmill.config.arguments import Names, PathName, path_text, public_function
from clipmill.config.model_choice import ModelChoice
from clipmill.contracts import Batch
from clipmill.data.tokenization import tokenize
from clipmill.errors import DamagedSampleError, InputError
from clipmill.images.decode import decode_image, visible_copy
from clipmill.models.built_model import BuiltModel
from clipmill.models.weights import digest_of
from clipmill.options.data import DEFAULT_MAX_IMAGE_PIXELS
from clipmill.options.model import ModelOptions
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.options.paths import absolute, absolute_model
from clipmill.options.values import Share
from clipmill.parallel import map_in_threads, usable_cores
from clipmill.run.load import OpenedModel, open_model
from clipmill.sources.image_files import read_picture
from clipmill.storage.urls import Url
from clipmill.terminal import log, muted, progress
from clipmill.towers.dense import DenseTower, dense_tower
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.tower import Side, evaluation_mode

T = TypeVar("T")
ImageInput = PathName | bytes | Image.Image
_ONE_IMAGE = (str, os.PathLike, Url, bytes, Image.Image)


class _Parts(NamedTuple):
    model: Any  # in evaluation mode, with open_clip's `encode_image` and `encode_text`, or a decoder's `generate`
    transform: Callable[[Image.Image], Tensor]
    tokenizer: Callable[[list[str]], Tensor]


class LoadedModel(_Parts):
    """A model with its preprocessing. It unpacks into `model, transform, tokenizer`."""

    _stored: "_Source | None" = None  # set by `load`

    def __repr__(self) -> str:
        return f"LoadedModel({self._stored.choice.name!r})" if self._stored else super().__repr__()

    def encode_images(self, images: ImageInput | Iterable[ImageInput], batch_size: int = DEFAULT_BATCH_SIZE) -> Tensor:
        """Unit vectors in float32 on the CPU: a row for each image, or one vector for a single image.

        Args:
            images: A path, encoded bytes or a Pillow image, or any number of them.
            batch_size: The number of images in one forward pass.
        """
        if isinstance(images, _ONE_IMAGE) or not _is_iterable(images):
            return self.encode_images([cast(ImageInput, images)])[0]
        source = self._loaded()
        towers, pixels = source.towers(), source.built.pixels

        def collate(some: list[ImageInput]) -> Batch:
            return towers.image.collate(list(map_in_threads(lambda one: pixels(_opened(one)), some, usable_cores())))

        return source.encode("image", images, collate, batch_size)

    def encode_texts(self, texts: str | Iterable[str], batch_size: int = DEFAULT_BATCH_SIZE) -> Tensor:
        """Unit vectors in float32 on the CPU: a row for each text, or one vector for a single text.

        Args:
            texts: A string, or any number of them. Each is cut off at the model's context length.
            batch_size: The number of texts in one forward pass.
        """
        if isinstance(texts, str) or not _is_iterable(texts):
            return self.encode_texts([cast(str, texts)])[0]
        source = self._loaded()
        towers = source.towers()

        def collate(some: list[str]) -> Batch:
            if others := [text for text in some if not isinstance(text, str)]:
                raise InputError(f"encode_texts takes strings, and was given {others[0]!r:.80}.")
            return towers.text.collate(tokenize(self.tokenizer, some, [0] * len(some)))

        return source.encode("text", texts, collate, batch_size)

    def dense(self) -> DenseTower:
        """The image tower, as a module that embeds every cell. Raises `InputError` for a tower that cannot."""
        return dense_tower(self.model)

    def origin(self) -> ModelChoice:
        """Where other functions find this model. Raises `InputError` if its weights are no longer the stored ones."""
        choice = self._loaded().choice
        with muted(log):
            stored = _open(choice).built
        if stored.weights is None:
            raise InputError(f"{choice.name} has random weights, which no file holds. Give its name instead.")
        if digest_of(stored.model) != digest_of(self.model):
            raise InputError(
                f"This model's weights differ from those in {choice.name}, which would be used. Load it again, or "
                "save the changed weights to a file and give that as `pretrained`."
            )
        return choice

    def _loaded(self) -> "_Source":
        if self._stored is None:
            raise InputError("This LoadedModel was put together by hand. Use one that clipmill.load returned.")
        return self._stored


@dataclass(frozen=True)
class _Source:
    built: BuiltModel
    choice: ModelChoice

    def towers(self) -> Towers:
        if not self.built.is_dual_encoder:
            raise InputError(f"{self.choice.name} is a {self.built.kind}, which has no embeddings.")
        return self._towers.to(self.built.model.logit_scale.device)  # the caller may have moved the model

    @cached_property
    def _towers(self) -> Towers:
        return Towers(self.built.model, self.built.preprocess, self.built.tokenizer, fast=True)

    def encode(self, side: Side, inputs: Iterable[T], collate: Callable[[list[T]], Batch], batch_size: int) -> Tensor:
        if batch_size < 1:
            raise InputError(f"batch_size is {batch_size}. Give at least 1.")
        if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):  # iterating would give the columns' names
            raise InputError(f"Give one column of this {type(inputs).__name__}, not all of it.")
        model, remaining = self.built.model, iter(inputs)
        parts, total = [torch.empty(0, model.embed_dim)], len(inputs) if isinstance(inputs, Sized) else None
        with evaluation_mode(model), torch.no_grad(), progress(f"encoding {side}s", total) as advance:
            while some := list(islice(remaining, batch_size)):
                batch = {name: tensor.to(model.logit_scale.device) for name, tensor in collate(some).items()}
                parts.append(self._towers.features_of(side, batch).float().cpu())
                advance(len(some))
        return torch.cat(parts)


@public_function()
def load(
    path: PathName,
    *,
    device: str | int | torch.device = "cpu",
    ema: bool = False,
    alpha: Share | None = None,
    allow_import: Names = (),
) -> LoadedModel:
    """Load a model for inference.

    Args:
        path: A run folder, whose newest sound checkpoint is used, a checkpoint, an export, or anything that `train`
            takes as `model`.
        device: The device to put the model on.
        ema: Use the EMA weights, which a run keeps with `ema_decay`.
        alpha: Interpolate between a run's starting weights (0) and its trained weights (1), as in WiSE-FT.
        allow_import: The import paths that a stored model may import.
    """
    choice = ModelChoice(str(path), ema, alpha, allow_import)
    opened = _open(choice)
    built, name = opened.built, str(opened.checkpoint.path) if opened.checkpoint else opened.options.model
    loaded = LoadedModel(built.model.to(device).eval(), built.transform, built.tokenizer)
    name = absolute(name) if opened.checkpoint or not built.is_dual_encoder else absolute_model(name)
    loaded._stored = _Source(built, choice._replace(name=name))
    return loaded


def _open(choice: ModelChoice) -> OpenedModel:
    opened = open_model(ModelOptions(model=choice.name), ema=choice.ema, allowed=choice.allow_import)
    if choice.alpha is not None:
        opened.blend(choice.alpha)
    return opened


def _is_iterable(inputs: object) -> bool:
    """A torch Dataset has only `__getitem__`."""
    return isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")


def _opened(image: object) -> Image.Image:
    """As a person sees it."""
    if not isinstance(image, _ONE_IMAGE):
        raise InputError(f"An image must be a path, bytes or a Pillow image, not a {type(image).__name__}.")
    name = "an image" if isinstance(image, bytes | Image.Image) else absolute(path_text(image))
    try:
        if isinstance(image, Image.Image):
            return visible_copy(image)
        data = image if isinstance(image, bytes) else read_picture(name)
        return Image.fromarray(decode_image(data, DEFAULT_MAX_IMAGE_PIXELS))
    except (DamagedSampleError, OSError) as error:
        raise InputError(f"Cannot read {name}: {error}.") from None
