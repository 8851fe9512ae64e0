"""A captioner's encoder: a library's image tower without its pooling, or a module from outside the package."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import open_clip
import timm
import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.timm_model import TimmModel
from open_clip.utils import to_2tuple
from torch import Tensor, nn

from clipmill.contracts import Json
from clipmill.errors import InputError, did_you_mean
from clipmill.models import from_transformers
from clipmill.models.built_model import as_json
from clipmill.models.factory import build_model, is_from_transformers, read_architecture
from clipmill.models.from_open_clip import open_clip_errors
from clipmill.options.base import refuse_changed
from clipmill.options.import_paths import create, import_object
from clipmill.options.model import ModelOptions
from clipmill.recipes.caption.options import DECODER_LABEL, CaptionOptions
from clipmill.towers.blocks import repeated_blocks
from clipmill.towers.tower import LibraryModule
from clipmill.towers.transformers_towers import recompute_activations

_USUAL_SIZE = 224
_USUAL_PREPROCESS = {
    "mean": open_clip.OPENAI_DATASET_MEAN,
    "std": open_clip.OPENAI_DATASET_STD,
    "interpolation": "bicubic",
    "resize_mode": "shortest",
}
_SMALLEST_TEXT_TOWER = {"context_length": 2, "vocab_size": 2, "width": 2, "heads": 1, "layers": 1}
_OPEN_CLIPS_OPTIONS = ("pretrained_image", "force_quick_gelu", "force_patch_dropout")


class OpenedEncoder(NamedTuple):
    module: nn.Module
    preprocess: Json
    weights: str | None  # where they came from; None if they are random


def model_options(config: CaptionOptions, pretrained: str | None = None) -> ModelOptions:
    """Those that describe `--model` itself."""
    own = config.model_dump(
        include=ModelOptions.model_fields.keys()
        - {"vision_model", "tokenizer", "force_context_length", "keep_text_positions"}
    )
    return ModelOptions.model_validate(own | {"pretrained": pretrained})


def describe_encoder(config: CaptionOptions, model: Json | None) -> Json:
    """Its part of the architecture. `model` is that of `--model`, if one is given."""
    forced = config.force_image_size and list(config.force_image_size * (2 // len(config.force_image_size)))
    if config.encoder or config.vision_model:
        given = [name for name in _OPEN_CLIPS_OPTIONS if getattr(config, name)]
        refuse_changed(config, given, "applies only to the image tower of an open_clip --model. Remove it.")
    if config.encoder:
        tower = model and (model.get("vision_cfg") or model["vision_config"])
        size = forced or list(to_2tuple((tower or {}).get("image_size", _USUAL_SIZE)))
        return {
            "kind": "imported",
            "name": config.encoder.rpartition(":")[2],
            "args": config.encoder_args,
            "size": size,
        }
    if config.vision_model and (timm_name := _timm_name(config.vision_model)):
        return _describe_timm(timm_name, forced or None)
    if config.vision_model or is_from_transformers(model or {}):
        found = from_transformers.read_image_encoder(config, config.cache_dir)
        return {"kind": "transformers", **{name: found[name] for name in ("config", "forced_side", "size")}}
    assert model, f"only a --model that ends in {DECODER_LABEL} has no architecture"
    kept: Json = {name: model[name] for name in ("embed_dim", "vision_cfg", "quick_gelu") if name in model}
    return {"kind": "open_clip", **kept, "size": list(to_2tuple(model["vision_cfg"].get("image_size", _USUAL_SIZE)))}


def read_model(config: CaptionOptions) -> Json | None:
    is_given = not config.model.endswith(DECODER_LABEL)
    return read_architecture(model_options(config), cache_dir=config.cache_dir) if is_given else None


def open_encoder(
    config: CaptionOptions, described: Json, weights: str | None, *, replaced: bool, has_logit_bias: bool
) -> OpenedEncoder:
    """With its own weights, or from a whole model's `weights`; with none if they are about to be `replaced`."""
    if not config.encoder and not config.vision_model:
        built = build_model(
            model_options(config, weights),
            siglip=has_logit_bias,
            cache_dir=config.cache_dir,
            resuming=replaced,
            needs_text=False,
        )
        return OpenedEncoder(_without_pooling(built.model.visual), built.preprocess, built.weights)
    if weights:
        flag = "--encoder" if config.encoder else "--vision-model"
        raise InputError(f"{weights} is not a captioner, and {flag} has weights of its own. Give only one of them.")
    preprocess = _USUAL_PREPROCESS | {"size": described["size"]}
    if described["kind"] == "imported":
        return OpenedEncoder(blank_encoder(described, config.encoder), as_json(preprocess), None)
    assert config.vision_model
    if described["kind"] == "timm":
        name = str(_timm_name(config.vision_model))
        with open_clip_errors(config.vision_model):
            trunk: LibraryModule = timm.create_model(
                name, pretrained=not replaced, cache_dir=config.cache_dir, **described["args"]
            )
        preprocess |= {key: trunk.pretrained_cfg[key] for key in ("mean", "std", "interpolation")}
        return OpenedEncoder(_TimmVectors(trunk), as_json(preprocess), config.vision_model)
    found = from_transformers.read_image_encoder(config, config.cache_dir)
    tower, is_loaded = from_transformers.build_image_encoder(described, None if replaced else config, config.cache_dir)
    origin = config.vision_model if is_loaded else None
    return OpenedEncoder(_without_pooling(tower), {name: found[name] for name in preprocess}, origin)


def blank_encoder(described: Json, import_path: str | None) -> nn.Module:
    """From its description, on the default device."""
    if described["kind"] == "imported":
        assert import_path
        factory = import_object(import_path, "--encoder")
        module = create(factory, [tuple(described["size"])], described["args"], "--encoder", import_path)
        if not isinstance(module, nn.Module):
            raise InputError(f"--encoder {import_path} gives a {type(module).__name__}, not a torch module.")
        return module
    if described["kind"] == "transformers":
        return _without_pooling(from_transformers.build_image_encoder(described, None, None)[0])
    with open_clip_errors("of the encoder"), tempfile.TemporaryDirectory() as folder:
        if described["kind"] == "timm":
            return _TimmVectors(timm.create_model(described["name"], pretrained=False, **described["args"]))
        settings = {key: value for key, value in described.items() if key not in ("kind", "size")}
        Path(folder, "open_clip_config.json").write_text(
            json.dumps({"model_cfg": settings | {"text_cfg": _SMALLEST_TEXT_TOWER}})
        )
        model = open_clip.create_model(
            f"local-dir:{folder}",
            load_weights=False,
            force_image_size=described["vision_cfg"].get("image_size"),  # a timm tower obeys only a forced size
            device=torch.get_default_device(),
        )
        return _without_pooling(model.visual)


class TowerVectors(nn.Module):
    """The vectors of a library's tower, before it pools them."""

    def __init__(self, tower: LibraryModule) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, images: Tensor) -> Tensor:
        return self.tower(images)

    def sharding_units(self) -> list[nn.Module]:
        return repeated_blocks(self.tower)

    def set_grad_checkpointing(self) -> None:
        self.tower.set_grad_checkpointing(True)


class _VitVectors(TowerVectors):
    def forward(self, images: Tensor) -> Tensor:
        pooled, patches = self.tower(images)
        return torch.cat([pooled[:, None], patches], dim=1) if pooled.ndim == 2 else patches


class _TimmVectors(TowerVectors):
    def __init__(self, trunk: LibraryModule) -> None:
        trunk.reset_classifier(0)
        super().__init__(trunk)

    def forward(self, images: Tensor) -> Tensor:
        features = self.tower.forward_features(images)
        return features.flatten(1, 2) if getattr(self.tower, "output_fmt", "") == "NHWC" else features


class _TransformersVectors(TowerVectors):
    def forward(self, images: Tensor) -> Tensor:
        return self.tower(pixel_values=images).last_hidden_state

    def set_grad_checkpointing(self) -> None:
        recompute_activations(self.tower)


def _without_pooling(tower: LibraryModule) -> nn.Module:
    if isinstance(tower, TimmModel):
        return _TimmVectors(tower.trunk)
    if isinstance(tower, ModifiedResNet):
        tower.attnpool = nn.Identity()
        return TowerVectors(tower)
    if hasattr(tower, "config"):
        return _TransformersVectors(tower)
    tower.output_tokens, tower.proj = True, None
    return _VitVectors(tower)


def _timm_name(name: str) -> str | None:
    """As `timm.create_model` takes it, if this is `timm/NAME`, `timm:NAME` or a folder that timm saved."""
    if (settings := Path(name, "config.json")).is_file():
        with open_clip_errors(name):
            stored = json.loads(settings.read_bytes())
        return f"local-dir:{name}" if "architecture" in stored and "model_type" not in stored else None
    return name[len("timm/") :] if name.startswith(("timm/", "timm:")) else None


def _describe_timm(name: str, forced_size: list[int] | None) -> Json:
    if not name.startswith("local-dir:") and not timm.is_model(name):
        raise InputError(f"--vision-model: timm has no model {name}.{did_you_mean(name, timm.list_models())}")
    with open_clip_errors(name):
        if name.startswith("local-dir:"):
            settings, name, args = timm.models._hub.load_model_config_from_path(name.removeprefix("local-dir:"))
        else:
            settings, args = vars(timm.get_pretrained_cfg(name, allow_unregistered=False)), {}
    size = forced_size or list(settings["input_size"][1:])
    args |= {"img_size": size} if settings.get("fixed_input_size") else {}
    return {"kind": "timm", "name": name.partition(".")[0], "args": args, "size": size}
