"""A model with its tokenizer and preprocessing, whichever library it comes from."""

import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from clipmill.errors import InputError


def _has_no_start() -> "BuiltModel":
    raise InputError("Only a model in training has starting weights to go back to.")


@dataclass(frozen=True)
class BuiltModel(ABC):
    # On the CPU in float32, with open_clip's `encode_image`, `encode_text`, `embed_dim`, `logit_scale`, `logit_bias`.
    # A recipe with a model of its own may do without those.
    model: Any
    tokenizer: Any  # from texts to one tensor, padded to its `context_length`
    architecture: dict[str, Any]  # the library's configuration, with every forced option applied
    weights: str | None  # where they came from; None if they are random
    # In a run, builds the model anew as it was before the run's first step.
    start: Callable[[], "BuiltModel"] = field(default=_has_no_start, compare=False, kw_only=True)

    @property
    @abstractmethod
    def preprocess(self) -> dict[str, Any]:
        """In open_clip's terms: `size`, `mean`, `std`, `interpolation` and `resize_mode`."""

    @property
    @abstractmethod
    def transform(self) -> Callable[[Image.Image], Tensor]:
        """The library's own evaluation transform, applied to the picture that a person sees."""

    @abstractmethod
    def save_companions(self, folder: Path) -> dict[str, Any]:
        """Write the files of the tokenizer and the processor. Returns the architecture that goes with them."""

    def describe(self) -> dict[str, Any]:
        """All that `rebuild_model` needs, as plain values and tensors."""
        with tempfile.TemporaryDirectory() as folder:
            architecture, files = self.save_companions(Path(folder)), files_as_tensors(Path(folder))
        return {"model_cfg": architecture, "preprocess_cfg": self.preprocess, "tokenizer_files": files}


class Skeleton(NamedTuple):
    """A model without its starting weights, and the shapes of its inputs."""

    model: Any
    image_size: tuple[int, int]
    context_length: int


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


def as_json(value: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy in which tuples are lists, so that stored and fresh values compare equal."""
    return json.loads(json.dumps(value))
