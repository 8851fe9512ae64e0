"""What the exporter needs to know of a format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import Tensor

from clipmill.models.built_model import BuiltModel
from clipmill.models.naflex import stacked_inputs

Features = tuple[Tensor, Tensor]  # of some images, and of some texts


def embeddings(built: BuiltModel, images: list[Image.Image], texts: list[str]) -> Features:
    model, pixels = built.model.eval(), stacked_inputs(built.transform, images, "cpu")
    return model.encode_image(pixels), model.encode_text(built.tokenizer(texts))


@dataclass(frozen=True)
class ExportFormat:
    library: str  # that loads it
    marker: str  # the file by which such a folder is recognised
    usage: str  # code for the model card
    check: Callable[[BuiltModel], None]  # raises `InputError` if the format cannot express the model
    write: Callable[[BuiltModel, Path], None]
    embed: Callable[[Path, list[Image.Image], list[str]], Features]  # with the written folder, by its own library
    expected: Callable[[BuiltModel, list[Image.Image], list[str]], Features] = embeddings
    pipeline: str = "zero-shot-image-classification"
    tags: Sequence[str] = ("clip", "clipmill")
    naflex_usage: str | None = None  # in place of `usage`. A format without it cannot hold a NaFlex model
