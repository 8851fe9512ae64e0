"""An exported captioner: its description, its weights and its tokenizer's files, in a folder."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from clipmill.config.captioning import EXPORTED_WEIGHTS
from clipmill.errors import InputError, first_line
from clipmill.models.built_model import BuiltModel, files_as_tensors
from clipmill.models.captioning.building import is_captioner, require_known_version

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


def read_captioner_folder(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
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
