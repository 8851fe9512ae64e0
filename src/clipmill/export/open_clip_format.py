"""open_clip's `local-dir:` layout, which is also that of its models on the Hugging Face Hub."""

import json
from functools import partial
from pathlib import Path

import open_clip
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from clipmill.contracts import Json
from clipmill.export.export_format import ExportFormat
from clipmill.export.to_open_clip import convert, require_convertible
from clipmill.models.built_model import BuiltModel
from clipmill.models.from_open_clip import open_clip_errors, with_decoder_length
from clipmill.models.from_transformers import BuiltFromTransformers
from clipmill.models.naflex import NAFLEX, open_clip_inputs, stacked_inputs, takes_patches, without_naflex
from clipmill.models.tokenizer_fit import open_clip_pooling

USAGE = """\
import open_clip

model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")"""
NAFLEX_USAGE = """\
import json

import open_clip
from torch.utils.data import default_collate

name, naflex = f"local-dir:{folder}", {"naflex": True, "use_timm": True}
model, _, make_transform = open_clip.create_model_and_transforms(name, aug_cfg=naflex)
shape = json.load(open(f"{folder}/open_clip_config.json"))["preprocess_cfg"]["naflex"]
transform = make_transform(shape["seq_len"], shape["patch_size"], flatten_patches=False)
features = model.eval().encode_image(default_collate([transform(image)]))
tokenizer = open_clip.get_tokenizer(name)"""


def check(built: BuiltModel) -> None:
    if isinstance(built, BuiltFromTransformers):
        require_convertible(built)


def write(built: BuiltModel, folder: Path) -> None:
    architecture, weights = convert(built, folder) if isinstance(built, BuiltFromTransformers) else _own(built, folder)
    preprocess = {name: built.preprocess[name] for name in ("mean", "std", "interpolation", "resize_mode")}
    if takes_patches(built.architecture):  # open_clip passes over this key, and `clipmill.load` goes by it
        preprocess[NAFLEX] = built.preprocess[NAFLEX]
        architecture["vision_cfg"]["image_seq_len"] = preprocess[NAFLEX]["seq_len"]
    settings = {"model_cfg": architecture, "preprocess_cfg": preprocess}
    (folder / "open_clip_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    copies = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    save_file(copies, folder / "open_clip_model.safetensors", {"format": "pt"})


def embed(folder: Path, images: list[Image.Image], texts: list[str]) -> tuple[Tensor, Tensor]:
    name = f"local-dir:{folder}"
    with open_clip_errors(name):
        model, transform = open_clip.create_model_from_pretrained(name)
        tokens = open_clip.get_tokenizer(name)(texts)
    if shape := json.loads((folder / "open_clip_config.json").read_bytes())["preprocess_cfg"].get(NAFLEX):
        transform = partial(open_clip_inputs, open_clip.get_model_preprocess_cfg(model) | {NAFLEX: shape})
    return model.eval().encode_image(stacked_inputs(transform, images, "cpu")), model.encode_text(tokens)


def _own(built: BuiltModel, folder: Path) -> tuple[Json, dict[str, Tensor]]:
    architecture = with_decoder_length(without_naflex(built.save_companions(folder)))
    architecture["text_cfg"] |= open_clip_pooling(built.model)
    if "timm_model_name" in (vision := architecture["vision_cfg"]):
        vision["timm_model_pretrained"] = False
        if hasattr(built.model.visual.trunk, "pos_embed"):  # open_clip tells such a tower only of a forced size
            vision["timm_model_kwargs"] = {
                **(vision.get("timm_model_kwargs") or {}),
                "img_size": built.preprocess["size"],
            }
    return architecture, built.model.state_dict()


OPEN_CLIP_FORMAT = ExportFormat(
    "open_clip", "open_clip_config.json", USAGE, check, write, embed, naflex_usage=NAFLEX_USAGE
)
