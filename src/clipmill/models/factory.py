"""Creating models: from options, or from the description that a checkpoint stores."""

import json
from types import ModuleType

import open_clip
from torch import Tensor

from clipmill.contracts import Json
from clipmill.errors import InputError
from clipmill.models import from_open_clip, from_transformers
from clipmill.models.built_model import BuiltModel, Skeleton, companions_on_disk
from clipmill.models.resize import Change, judge_text_change, refuse_other_shapes, resize_weights
from clipmill.options.model import ModelOptions
from clipmill.terminal import log


def read_architecture(options: ModelOptions, *, siglip: bool = False, cache_dir: str | None = None) -> Json:
    """The model's configuration with the options applied. Builds nothing."""
    return _library_of(options).read_architecture(options, siglip, cache_dir)


def build_model(
    options: ModelOptions,
    *,
    siglip: bool = False,
    cache_dir: str | None = None,
    resuming: bool = False,
    needs_text: bool = True,
) -> BuiltModel:
    """With `resuming`, starting weights are not loaded: a checkpoint's are about to replace them."""
    built = _library_of(options).build_model(options, siglip, cache_dir, resuming)
    if built.misfit and needs_text:
        if not resuming:  # what a run has stored must still open
            raise InputError(f"{options.model}: {built.misfit}")
        log.warning(built.misfit)
    return built


def build_skeleton(options: ModelOptions, device: str, cache_dir: str | None = None) -> Skeleton:
    return _library_of(options).build_skeleton(options, device, cache_dir)


def rebuild_model(
    description: Json, weights: dict[str, Tensor], origin: str, sizes: ModelOptions | None = None
) -> BuiltModel:
    """As it was saved, or at the image size and context length that `sizes` force."""
    library = from_transformers if is_from_transformers(description["model_cfg"]) else from_open_clip
    with companions_on_disk(description["tokenizer_files"], origin) as folder:
        built = library.rebuild_model(description, folder, origin, sizes or ModelOptions())
    if sizes:
        change = Change(description["preprocess_cfg"]["size"], sizes.keep_text_positions)
        if sizes.force_context_length and (before := _saved_context_length(description)):
            judge_text_change(built.model, before, sizes.force_context_length, change)
        weights = resize_weights(built.model, weights, change)
        refuse_other_shapes(built.model, weights, origin)
    built.model.load_state_dict(weights)
    if built.misfit:
        log.warning(built.misfit)
    return built


def is_from_transformers(architecture: Json) -> bool:
    return "model_type" in architecture


def is_siglip(architecture: Json) -> bool:
    """Whether it trains with the sigmoid loss unless told otherwise. As in open_clip, none of that library's does."""
    return architecture.get("model_type") in ("siglip", "siglip2")


def has_logit_bias(architecture: Json) -> bool:
    if is_from_transformers(architecture):
        return is_siglip(architecture) or "logit_bias" in architecture.get("clipmill", {})
    return architecture.get("init_logit_bias") is not None


def is_generative(architecture: Json) -> bool:
    return not is_from_transformers(architecture) and open_clip.traits_from_config(architecture).generative


def _saved_context_length(description: Json) -> int | None:
    architecture = description["model_cfg"]
    if not is_from_transformers(architecture):
        return architecture["text_cfg"].get("context_length", open_clip.tokenizer.DEFAULT_CONTEXT_LENGTH)
    settings = json.loads(description["tokenizer_files"]["tokenizer_config.json"].numpy().tobytes())
    return settings.get("model_max_length")


def _library_of(options: ModelOptions) -> ModuleType:
    return from_transformers if options.model.startswith("hf:") or options.vision_model else from_open_clip
