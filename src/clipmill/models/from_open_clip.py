"""open_clip's models: by name, from `local-dir:` and from `hf-hub:`. The architecture is its `model_cfg`."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
from open_clip.tokenizer import DEFAULT_CONTEXT_LENGTH
from open_clip.utils import to_2tuple
from PIL import Image
from timm.layers import PatchEmbed
from torchvision.transforms import Compose

from clipmill.contracts import Json
from clipmill.errors import InputError, did_you_mean, first_line, missing_transformers
from clipmill.images.aspect import within_aspect
from clipmill.images.visible import visible_rgb
from clipmill.models import naflex
from clipmill.models.built_model import BuiltModel, ImageInput, Skeleton, as_json
from clipmill.models.resize import Change, judge_text_change
from clipmill.models.tokenizer_fit import fit_open_clip_pooling
from clipmill.models.weights import load_weights, weights_file
from clipmill.options.model import SIZE_OPTIONS, ModelOptions
from clipmill.storage.urls import place_of
from clipmill.towers.patches import naflex_preprocess
from clipmill.towers.tower import LibraryModule

_SIGLIP_START = {"init_logit_scale": math.log(10), "init_logit_bias": -10.0}


class BuiltFromOpenClip(BuiltModel):
    kind = "open_clip"

    @property
    def preprocess(self) -> Json:
        settings = open_clip.get_model_preprocess_cfg(self.model)
        if naflex.takes_patches(self.architecture):
            return as_json(settings | naflex_preprocess(*naflex.open_clip_shape(self.architecture, self.model)))
        return as_json(settings | {"size": to_2tuple(settings["size"])})

    @property
    def transform(self) -> Callable[[Image.Image], ImageInput]:
        if naflex.takes_patches(self.architecture):
            return partial(naflex.open_clip_inputs, self.preprocess)
        return evaluation_transform(self.preprocess)

    @property
    def pixels(self) -> Callable[[Image.Image], torch.Tensor]:
        if naflex.takes_patches(self.architecture):
            return partial(naflex.resized_patches, self.preprocess)
        *own, library = evaluation_transform(self.preprocess).transforms
        *resizing, _to_tensor, _normalize = library.transforms
        return Compose([*own, *resizing, np.array, torch.from_numpy])

    def save_companions(self, folder: Path) -> Json:
        architecture = as_json(self.architecture)
        if hasattr(self.tokenizer, "save_pretrained"):
            architecture["text_cfg"] |= self.tokenizer.save_pretrained(str(folder)) or {}
        return architecture


def evaluation_transform(preprocess: Json) -> Compose:
    settings = open_clip.transform.PreprocessCfg(**preprocess)
    shorten = partial(within_aspect, resize_mode=settings.resize_mode)
    return Compose([visible_rgb, shorten, open_clip.transform.image_transform_v2(settings, is_train=False)])


def read_architecture(options: ModelOptions, siglip: bool, cache_dir: str | None) -> Json:
    name = options.model
    if options.tokenizer or options.projection_dim:
        raise InputError(
            "--tokenizer and --projection-dim apply to transformers' models, not open_clip's. Remove them."
        )
    with open_clip_errors(name):
        place = name if ":" in name else name.replace("/", "-")
        if name.startswith("hf-hub:"):  # `get_model_config` would look in the default cache only
            fetch = open_clip.pretrained.download_pretrained_from_hf
            file = fetch(name.removeprefix("hf-hub:"), filename="open_clip_config.json", cache_dir=cache_dir)
            place = f"local-dir:{Path(file).parent}"
        architecture = open_clip.get_model_config(place)
        if architecture is None and Path(name).exists():
            cure = f"For a file of weights alone, name the architecture: --model NAME --pretrained {name}"
            raise InputError(f"--model {name} is not a run, nor a folder with a model's configuration. {cure}.")
        if architecture is None:
            hint = did_you_mean(name, open_clip.list_models())
            raise InputError(f"--model {name} is not an open_clip name, local-dir:DIR, hf-hub:REPO or hf:NAME.{hint}")
        traits = open_clip.traits_from_config(architecture)
        if traits.family.value not in ("clip", "coca"):
            raise InputError(f"--model {name}: clipmill lacks support for {traits.family.value} models.")
        forced = (
            (architecture, "quick_gelu", options.force_quick_gelu or None),
            (architecture, "custom_text", options.force_custom_text or None),
            (architecture["vision_cfg"], "image_size", _forced_shape(options)["force_image_size"]),
            (architecture["vision_cfg"], "patch_dropout", options.force_patch_dropout),
            (architecture["text_cfg"], "context_length", options.force_context_length),
        )
    for section, key, value in forced:
        if value is not None:
            section[key] = value
    with open_clip_errors(name):
        architecture = naflex.with_open_clip_naflex(architecture, options, place)
    return as_json(architecture | (_SIGLIP_START if siglip else {}))


def build_model(options: ModelOptions, siglip: bool, cache_dir: str | None, resuming: bool) -> BuiltModel:
    architecture = read_architecture(options, siglip, cache_dir)
    name = options.model if ":" in options.model else options.model.replace("/", "-")
    is_tag = open_clip.is_pretrained_cfg(name, options.pretrained or "")
    # A tag also brings its preprocessing. A file may be gone by the time that a run resumes.
    tag, file = locate_weights(name, options.pretrained if is_tag or not resuming else None)
    own_weights = not (file or resuming) and _has_own_weights(name)
    published = None
    if (tag or own_weights) and not resuming and any(getattr(options, each) for each in SIZE_OPTIONS):
        published = read_architecture(options.model_copy(update=dict.fromkeys(SIZE_OPTIONS)), False, cache_dir)
    size = to_2tuple(published["vision_cfg"].get("image_size", 1)) if published else None
    # open_clip takes the old grid for a square, and moves every text position. timm resizes its own towers.
    is_oblong = size and size[0] != size[1] and "timm_model_name" not in architecture["vision_cfg"]
    if published and (options.keep_text_positions or is_oblong):
        file, own_weights = _published_file(name, tag, cache_dir), False
    preprocess = {
        "mean": options.image_mean,
        "std": options.image_std,
        "interpolation": options.image_interpolation,
        "resize_mode": options.image_resize_mode,
    }
    if options.pretrained_image and "timm_model_name" not in architecture["vision_cfg"]:
        raise InputError(f"--pretrained-image needs a timm image tower, and {name} has none. Use --pretrained.")
    with open_clip_errors(name):
        model = open_clip.create_model(
            name,
            pretrained=tag,
            load_weights=not (file or resuming),
            require_pretrained=own_weights,
            pretrained_image=options.pretrained_image and not (file or resuming),
            pretrained_text=not (file or resuming),
            force_preprocess_cfg=preprocess,
            cache_dir=cache_dir,
            **_forced_shape(options),
            **(_SIGLIP_START if siglip else {}),
        )
        tokenizer = open_clip.get_tokenizer(name, context_length=options.force_context_length, cache_dir=cache_dir)
    if options.force_image_size:
        _refuse_fixed_size(model, name)
    if file:
        load_weights(model, file, Change(size, options.keep_text_positions))
    elif published:
        judge_text_change(model, _context_length(published), _context_length(architecture))
    weights = options.pretrained or (name if own_weights or published else None)
    return BuiltFromOpenClip(model, tokenizer, architecture, weights, misfit=fit_open_clip_pooling(model, tokenizer))


def build_skeleton(options: ModelOptions, device: str, cache_dir: str | None) -> Skeleton:
    name = options.model if ":" in options.model else options.model.replace("/", "-")
    architecture = read_architecture(options, False, cache_dir)
    context = _context_length(architecture)
    with torch.device(device), open_clip_errors(name):
        model = open_clip.create_model(
            name,
            load_weights=False,
            pretrained_text=False,
            device=device,
            cache_dir=cache_dir,
            **_forced_shape(options),
        )
    if options.force_image_size:
        _refuse_fixed_size(model, name)
    if naflex.takes_patches(architecture):
        return Skeleton.of(model, naflex.largest_shape(*naflex.open_clip_shape(architecture, model), options), context)
    return Skeleton(model, to_2tuple(model.visual.image_size), context, has_decoder=isinstance(model, open_clip.CoCa))


def rebuild_model(description: Json, companions: Path, origin: str, sizes: ModelOptions) -> BuiltModel:
    settings = as_json({key: description[key] for key in ("model_cfg", "preprocess_cfg")})
    architecture = naflex.at_forced_length(settings["model_cfg"], sizes)
    if forced := _forced_shape(sizes)["force_image_size"]:
        architecture["vision_cfg"]["image_size"] = settings["preprocess_cfg"]["size"] = forced
    if sizes.force_context_length:
        architecture["text_cfg"]["context_length"] = sizes.force_context_length
    (companions / "open_clip_config.json").write_text(
        json.dumps(settings | {"model_cfg": with_decoder_length(naflex.without_naflex(architecture))})
    )
    size = architecture["vision_cfg"].get("image_size")  # a timm tower obeys only a forced size
    name = f"local-dir:{companions}"
    with open_clip_errors(origin):
        model = open_clip.create_model(name, load_weights=False, pretrained_text=False, force_image_size=size)
        tokenizer = open_clip.get_tokenizer(name)
    if forced:
        _refuse_fixed_size(model, origin)
    misfit = fit_open_clip_pooling(model, tokenizer)
    return BuiltFromOpenClip(model, tokenizer, architecture, origin, misfit=misfit)


def with_decoder_length(architecture: Json) -> Json:
    """A forced context length holds for CoCa's decoder too."""
    decoder, length = architecture.get("multimodal_cfg"), architecture["text_cfg"].get("context_length")
    return (
        architecture | {"multimodal_cfg": decoder | {"context_length": length}} if decoder and length else architecture
    )


def locate_weights(name: str, pretrained: str | None) -> tuple[str | None, str | None]:
    """A tag for open_clip to fetch, or a file. We load files ourselves: it ignores them for local-dir models."""
    if not pretrained:
        return None, None
    if open_clip.is_pretrained_cfg(name.replace("/", "-"), pretrained):
        return pretrained, None
    if "/" not in pretrained and not Path(pretrained).exists():
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
        raise InputError(f"--pretrained {pretrained} is neither a file nor a tag of {name}. Its tags: {tags}.")
    if not place_of(file := weights_file(pretrained)).is_file():
        raise InputError(f"There is no file of weights at {pretrained}.")
    return None, file


def _refuse_fixed_size(model: LibraryModule, name: str) -> None:
    """open_clip leaves a timm tower as it is if that cannot change its size, and the first picture then fails."""
    stem = next((module for module in model.visual.modules() if isinstance(module, PatchEmbed)), None)
    if stem and stem.strict_img_size and stem.img_size and stem.img_size != to_2tuple(model.visual.image_size):
        raise InputError(
            f"The image tower of {name} cannot be resized: it takes only {stem.img_size[0]} x {stem.img_size[1]} "
            "pixels. Remove --force-image-size."
        )


def _published_file(name: str, tag: str | None, cache_dir: str | None) -> str:
    """The weights that open_clip would load for this model."""
    kind, _, place = name.partition(":")
    with open_clip_errors(name):
        if tag:
            return open_clip.download_pretrained(open_clip.get_pretrained_cfg(name, tag), cache_dir=cache_dir)
        if kind == "hf-hub":
            return open_clip.pretrained.download_pretrained_from_hf(place, cache_dir=cache_dir)
    return weights_file(place)


def _context_length(architecture: Json) -> int:
    return architecture["text_cfg"].get("context_length", DEFAULT_CONTEXT_LENGTH)


def _forced_shape(options: ModelOptions) -> Json:
    size = options.force_image_size
    forced = options.model_dump(include={name for name in ModelOptions.model_fields if name.startswith("force_")})
    forced |= naflex.open_clip_conversion(options)
    return forced | {"force_image_size": size and (size[0] if len(size) == 1 else list(size))}


def _has_own_weights(name: str) -> bool:
    kind, _, place = name.partition(":")
    if kind == "local-dir":
        return any(path.suffix in (".safetensors", ".bin", ".pth") for path in Path(place).iterdir())
    return kind == "hf-hub"


@contextmanager
def open_clip_errors(name: str) -> Iterator[None]:
    """Shorten open_clip's errors, and hush its warnings about random weights, which the summary states."""
    logger = logging.getLogger("open_clip")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except (ImportError, OSError, RuntimeError, ValueError, KeyError, TypeError, AssertionError) as error:
        if "transformers" in str(error) and isinstance(error, ImportError | RuntimeError):
            raise missing_transformers(name) from None
        raise InputError(f"Cannot create the model {name}: {first_line(error)}") from None
    finally:
        logger.setLevel(level)
