"""A model with its tokenizer and preprocessing, whichever library it comes from."""

import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import Compose

from clipmill.contracts import Json
from clipmill.errors import InputError
from clipmill.towers.adapters import StockTower, stock_towers
from clipmill.towers.tower import ClipModel, ImageModel, Side, TextTokenizer

ImageInput = Any  # a tensor, or for a NaFlex model a dictionary of tensors


def _has_no_start() -> "BuiltModel":
    raise InputError("Only a model in training has starting weights to go back to.")


@dataclass(frozen=True)
class BuiltModel(ABC):
    kind: ClassVar[str]  # the export format that is its own
    is_dual_encoder: ClassVar[bool] = True  # if not, the model is a recipe's own, and only an `ImageModel`

    model: ClipModel  # on the CPU in float32
    tokenizer: TextTokenizer
    architecture: Json  # the library's configuration, with every forced option applied
    weights: str | None  # where they came from; None if they are random
    # In a run, builds the model anew as it was before the run's first step.
    start: Callable[[], "BuiltModel"] = field(default=_has_no_start, compare=False, kw_only=True)
    misfit: str | None = field(default=None, kw_only=True)  # why the tokenizer does not suit the text tower
    # Under gradient checkpointing, the share of the blocks that a fast tower recomputes. Other towers recompute all.
    recomputed_share: float = field(default=1.0, kw_only=True)

    @property
    @abstractmethod
    def preprocess(self) -> Json:
        """In open_clip's terms: `size`, `mean`, `std`, `interpolation` and `resize_mode`."""

    @property
    @abstractmethod
    def transform(self) -> Callable[[Image.Image], ImageInput]:
        """The library's own evaluation transform, applied to the image that a person sees."""

    @property
    def pixels(self) -> Callable[[Image.Image], Tensor]:
        """The same, as a tower takes it: height x width x RGB, and in uint8 if the tower can do the rest.

        A NaFlex tower takes a grid of patches instead.
        """
        return Compose([self.transform, partial(torch.permute, dims=(1, 2, 0))])

    @abstractmethod
    def save_companions(self, folder: Path) -> Json:
        """Write the files of the tokenizer and the processor. Returns the architecture that goes with them."""

    def stock_towers(self) -> dict[Side, StockTower]:
        return stock_towers(self.model, self.preprocess, self.tokenizer(["a photo"]))

    def describe(self) -> Json:
        """All that `rebuild_model` needs, as plain values and tensors."""
        with tempfile.TemporaryDirectory() as folder:
            architecture, files = self.save_companions(Path(folder)), files_as_tensors(Path(folder))
        return {"model_cfg": architecture, "preprocess_cfg": self.preprocess, "tokenizer_files": files}


class Skeleton(NamedTuple):
    """A model without its starting weights, and the shapes of its inputs."""

    model: ImageModel
    image_size: tuple[int, int]
    context_length: int
    has_decoder: bool = False  # if so, calling the model on images and tokens runs all of it
    naflex: Json | None = None  # the largest `seq_len` and `patch_size` of training, if it takes patches

    @classmethod
    def of(cls, model: ImageModel, preprocess: Json, context_length: int) -> "Skeleton":
        return cls(model, tuple(preprocess["size"]), context_length, naflex=preprocess.get("naflex"))

    @property
    def preprocess(self) -> Json:
        """Enough to build its towers."""
        return {
            "size": self.image_size,
            "mean": [0.0],
            "std": [1.0],
            **({"naflex": self.naflex} if self.naflex else {}),
        }


def files_as_tensors(folder: Path) -> dict[str, Tensor]:
    return {
        path.relative_to(folder).as_posix(): torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.stat().st_size
    }


@contextmanager
def companions_on_disk(files: Mapping[str, Tensor], origin: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        for name, data in files.items():
            path = (folder / name).resolve()
            if not path.is_relative_to(folder):
                raise InputError(f"{origin} names a tokenizer file outside its folder: {name}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.numpy().tobytes())
        yield folder


def as_json(value: Json) -> Json:
    """A deep copy in which tuples are lists, so that stored and fresh values compare equal."""
    return json.loads(json.dumps(value))
