"""A folder for onnxruntime: a graph for each tower, and preprocessing that needs neither torch nor clipmill."""

import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import torch
from PIL import Image

from clipmill.errors import InputError, first_line
from clipmill.export.export_format import ExportFormat, Features, embeddings
from clipmill.export.onnx.graphs import write_graph
from clipmill.models.built_model import BuiltModel

USAGE = """\
# pip install numpy onnxruntime pillow "tokenizers<1"
import sys

sys.path.append(folder)
from onnx_encoder import Encoder

encoder = Encoder(folder)
image_embeddings = encoder.encode_images(images)  # paths or Pillow images
text_embeddings = encoder.encode_texts(texts)
similarities = image_embeddings @ text_embeddings.T"""
_LIBRARIES = ("onnx", "onnxruntime", "onnxscript", "tokenizers")
_ENCODER = "onnx_encoder.py"
_TRACED_BATCH = 3  # the check runs batches of other sizes


def check(built: BuiltModel) -> None:
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        raise InputError(f"This format needs {missing[0]}. Install clipmill with the [onnx] extra.")
    from clipmill.export.onnx.preprocessing import require_same_inputs

    require_same_inputs(built)


def write(built: BuiltModel, folder: Path) -> None:
    from clipmill.export.onnx.preprocessing import encoder_source, settings_of
    from clipmill.export.onnx.tokenizer import standalone_tokenizer

    write_graph(built.model, "image", torch.zeros(_TRACED_BATCH, 3, *built.preprocess["size"]), folder)
    write_graph(built.model, "text", built.tokenizer(["a photo"] * _TRACED_BATCH), folder)
    standalone_tokenizer(built.tokenizer).save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "preprocessing.json").write_text(json.dumps(settings_of(built), indent=2) + "\n")
    (folder / _ENCODER).write_text(encoder_source(), encoding="utf-8")


def embed(folder: Path, images: list[Image.Image], texts: list[str]) -> Features:
    """As a batch, and then the first of each alone."""
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    try:
        encoder = runpy.run_path(str(folder / _ENCODER))["Encoder"](folder)
        of_images = [torch.from_numpy(encoder.encode_images(batch)) for batch in (images, images[:1])]
        of_texts = [torch.from_numpy(encoder.encode_texts(batch)) for batch in (texts, texts[:1])]
    except (
        errors.Fail,
        errors.InvalidArgument,
        errors.InvalidGraph,
        errors.NotImplemented,
        errors.RuntimeException,
    ) as error:
        raise InputError(
            f"onnxruntime cannot run this model: {first_line(error)}. Export in another --format."
        ) from None
    return torch.cat(of_images), torch.cat(of_texts)


def expected(built: BuiltModel, images: list[Image.Image], texts: list[str]) -> Features:
    return embeddings(built, [*images, images[0]], [*texts, texts[0]])


ONNX_FORMAT = ExportFormat("onnx", "image.onnx", USAGE, check, write, embed, expected)
