"""An exported captioner, which no other library has a class for: its description, weights and tokenizer's files."""

import json
from pathlib import Path

import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from clipmill.contracts import Json
from clipmill.errors import InputError, first_line
from clipmill.export.export_format import ExportFormat
from clipmill.models.built_model import BuiltModel, files_as_tensors
from clipmill.recipes.caption.assembly import BuiltCaptioner, is_captioner, rebuild_captioner, require_known_version
from clipmill.recipes.caption.options import EXPORTED_WEIGHTS
from clipmill.recipes.caption.tokenizers import teacher_forcing

DESCRIPTION = "captioner.json"
_TOKENIZER = "tokenizer"
_KEYS = ("model_cfg", "preprocess_cfg", "imports", "embedding_width")


def write_captioner(built: BuiltModel, folder: Path) -> None:
    (folder / _TOKENIZER).mkdir()
    built.save_companions(folder / _TOKENIZER)
    description = built.describe()
    (folder / DESCRIPTION).write_text(json.dumps({key: description[key] for key in _KEYS}, indent=2) + "\n")
    weights = {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in built.model.state_dict().items()
    }
    save_file(weights, folder / EXPORTED_WEIGHTS, {"format": "pt"})


def read_captioner_folder(folder: Path) -> tuple[Json, dict[str, Tensor]]:
    """Its description, as a checkpoint has it, and its weights."""
    try:
        stored = json.loads((folder / DESCRIPTION).read_bytes())
        if not is_captioner(stored["model_cfg"]):
            raise ValueError("it does not describe a captioner")
        require_known_version(stored["model_cfg"], str(folder))
        description = {key: stored[key] for key in _KEYS} | {"tokenizer_files": files_as_tensors(folder / _TOKENIZER)}
        return description, load_file(folder / EXPORTED_WEIGHTS)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"{folder} is not a whole export of a captioner ({first_line(error)}). Export it again."
        ) from None


def _check(built: BuiltModel) -> None:
    if not isinstance(built, BuiltCaptioner):
        raise InputError("--format captioner is for the runs of --recipe caption. Choose another format.")


def _outputs(built: BuiltModel, images: list[Image.Image], texts: list[str]) -> tuple[Tensor, Tensor]:
    """The encoder's vectors, and the decoder's states for the first picture."""
    assert isinstance(built, BuiltCaptioner)
    image = built.model.eval().encode_image(torch.stack(list(map(built.transform, images))))
    states = built.model.text_decoder(teacher_forcing(built.tokenizer(texts))["inputs"], image[[0] * len(texts)])
    return image.flatten(1), states.flatten(1)


def _embed(folder: Path, images: list[Image.Image], texts: list[str]) -> tuple[Tensor, Tensor]:
    description, weights = read_captioner_folder(folder)
    loaded = list(description["imports"].values())  # they were written a moment ago, from a model that has them
    return _outputs(rebuild_captioner(description, weights, str(folder), loaded), images, texts)


_USAGE = """\
import clipmill

model, transform, tokenizer = clipmill.load(folder)
[tokens] = model.generate(transform(image)[None], beam_size=3)
print(tokenizer.decode(tokens))"""

CAPTIONER_FORMAT = ExportFormat(
    "clipmill",
    DESCRIPTION,
    _USAGE,
    _check,
    write_captioner,
    _embed,
    _outputs,
    pipeline="image-to-text",
    tags=["clipmill"],
)
