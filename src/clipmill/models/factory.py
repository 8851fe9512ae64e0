"""Creating models: from options, or from the description that a checkpoint stores."""

import os
from types import ModuleType
from typing import Any

import open_clip

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.models import from_open_clip, from_transformers
from clipmill.models.built_model import BuiltModel, Skeleton, companions_on_disk
from clipmill.models.from_open_clip import locate_weights
from clipmill.options.common import ModelOptions

__all__ = ["BuiltModel", "locate_weights"]


def read_architecture(options: ModelOptions, *, siglip: bool = False, cache_dir: str | None = None) -> dict[str, Any]:
    """The model's configuration with the options applied. Builds nothing."""
    return _library_of(options).read_architecture(options, siglip, cache_dir)


def build_model(
    options: ModelOptions, *, siglip: bool = False, cache_dir: str | None = None, resuming: bool = False
) -> BuiltModel:
    """With `resuming`, starting weights are not loaded: a checkpoint's are about to replace them."""
    return _library_of(options).build_model(options, siglip, cache_dir, resuming)


def build_skeleton(options: ModelOptions, device: str, cache_dir: str | None = None) -> Skeleton:
    return _library_of(options).build_skeleton(options, device, cache_dir)


def rebuild_model(description: dict[str, Any], weights: dict[str, Any], origin: str) -> BuiltModel:
    library = from_transformers if is_from_transformers(description["model_cfg"]) else from_open_clip
    with companions_on_disk(description["tokenizer_files"], origin) as folder:
        built = library.rebuild_model(description, folder, origin)
    built.model.load_state_dict(weights)
    return built


def teacher_options(config: TrainConfig) -> ModelOptions:
    if "/" in (name := config.distill_model or "") and os.path.exists(name):
        raise InputError(
            f"--distill-model {name} is a path. Give an export as local-dir:DIR or hf:DIR, "
            "or a model's name with its checkpoint as --distill-pretrained."
        )
    return ModelOptions(model=name, pretrained=config.distill_pretrained)


def is_from_transformers(architecture: dict[str, Any]) -> bool:
    return "model_type" in architecture


def is_siglip(architecture: dict[str, Any]) -> bool:
    """Whether it trains with the sigmoid loss unless told otherwise. As in open_clip, none of that library's does."""
    return architecture.get("model_type") == "siglip"


def is_generative(architecture: dict[str, Any]) -> bool:
    return not is_from_transformers(architecture) and open_clip.traits_from_config(architecture).generative


def _library_of(options: ModelOptions) -> ModuleType:
    return from_transformers if options.model.startswith("hf:") or options.vision_model else from_open_clip
