"""Models in transformers' format: `hf:` CLIP-like models, SigLIP and dual encoders, and two newly joined encoders.

The architecture is the model's `config.json`, with the forced options applied and our additions under `clipmill`.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor, nn

from clipmill.contracts import Json
from clipmill.errors import InputError, listing
from clipmill.images.aspect import within_aspect
from clipmill.images.visible import visible_rgb
from clipmill.models import naflex
from clipmill.models.built_model import BuiltModel, ImageInput, Skeleton, as_json
from clipmill.models.clip_like import require_clip_layout, require_same_embeddings
from clipmill.models.image_processors import ImageProcessor, apply_image_options, cuts_patches, preprocess_of
from clipmill.models.resize import Change, judge_text_change, position_tables, resize_weights
from clipmill.models.tokenizer_fit import fit_transformers_pooling, with_trained_case
from clipmill.models.transformers_files import (
    SIGLIPS,
    config_of,
    image_place,
    lacks_weights,
    tower_config,
    tower_places,
    transformers_errors,
)
from clipmill.models.weights import load_weights, weights_file
from clipmill.options.base import flag_of
from clipmill.options.model import ModelOptions
from clipmill.terminal import log
from clipmill.towers.transformers_towers import TransformersModel, TransformersTokenizer, width_of

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

DUAL = "vision-text-dual-encoder"
_KINDS = ("clip", *SIGLIPS, DUAL)
_OPEN_CLIPS_OPTIONS = (
    *("pretrained_image", "force_quick_gelu", "force_patch_dropout", "force_custom_text"),
    *("force_naflex_vision", "force_naflex_patch_interp", "naflex_patch_sizes"),
)
_USUAL_CONTEXT = 128
_STRETCHABLE = ("clip_text_model", "siglip_text_model", "siglip2_text_model")
# Whole models of which a tower is taken, and the encoders of models that also have a decoder.
_TOWER_CLASSES = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "clip_text_model": "CLIPTextModel"}
_TOWER_CLASSES |= {"siglip_text_model": "SiglipTextModel", "siglip2_text_model": "Siglip2TextModel"}


@dataclass(frozen=True)
class BuiltFromTransformers(BuiltModel):
    kind = "transformers"

    model: TransformersModel
    tokenizer: TransformersTokenizer
    image_processor: ImageProcessor

    @property
    def preprocess(self) -> Json:
        return as_json(preprocess_of(self.image_processor))

    @property
    def transform(self) -> Callable[[Image.Image], ImageInput]:
        if naflex.takes_patches(self.architecture):
            return partial(naflex.processor_inputs, self.image_processor)
        return partial(_process, self.image_processor, self.preprocess["resize_mode"])

    @property
    def pixels(self) -> Callable[[Image.Image], Tensor]:
        if naflex.takes_patches(self.architecture):
            return partial(naflex.processed_patches, self.image_processor)
        return super().pixels

    def save_companions(self, folder: Path) -> Json:
        self.tokenizer.inner.save_pretrained(folder)
        self.image_processor.save_pretrained(folder)
        return as_json(self.architecture)


def read_architecture(options: ModelOptions, siglip: bool, cache_dir: str | None) -> Json:
    if given := [name for name in _OPEN_CLIPS_OPTIONS if getattr(options, name)]:
        raise InputError(f"{flag_of(given[0])} applies only to open_clip's models. Remove it.")
    if options.projection_dim and not options.vision_model:
        raise InputError(f"--projection-dim is for joined encoders, and {options.model} has its own. Remove it.")
    vision, text = tower_places(options, cache_dir)
    if options.vision_model:
        towers = {
            part: tower_config(place, part, cache_dir)
            for part, place in (("vision_config", vision), ("text_config", text))
        }
        architecture: Json = {"model_type": DUAL, "projection_dim": options.projection_dim or 512, **towers}
    elif not {"vision_config", "text_config"} <= (architecture := config_of(vision, cache_dir)).keys():
        raise InputError(
            f"{options.model} is a {architecture.get('model_type')} model, not CLIP, SigLIP or a dual encoder. "
            "To join two encoders, give --vision-model and --text-model."
        )
    if architecture["model_type"] not in _KINDS:
        with transformers_errors(options.model):
            require_clip_layout(whole_config(architecture), options.model)
    if architecture["model_type"] == "siglip2":
        with transformers_errors(options.model) as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(vision, cache_dir=cache_dir)
            architecture[naflex.NAFLEX] = {"seq_len": processor.max_num_patches, "patch_size": processor.patch_size}
    elif options.use_naflex:
        raise InputError("--use-naflex: of transformers' models only those of type siglip2 take patches. Remove it.")
    architecture = _at_forced_sizes(architecture, options)
    if siglip and architecture["model_type"] not in SIGLIPS:
        architecture["clipmill"]["logit_bias"] = True
    return architecture


def _at_forced_sizes(architecture: Json, options: ModelOptions) -> Json:
    architecture = as_json(naflex.at_forced_length(architecture, options))
    own, text = architecture.setdefault("clipmill", {}), architecture["text_config"]  # an export has its own already
    if side := _forced_side(options):
        own["image_size"] = side
    if length := options.force_context_length:
        own["context_length"] = length
        if options.keep_text_positions and text.get("model_type") in _STRETCHABLE and length > _positions_of(text):
            text["max_position_embeddings"] = length
    return architecture


def _positions_of(text_config: Json) -> int:
    with transformers_errors(text_config["model_type"]) as transformers:
        return transformers.AutoConfig.for_model(**text_config).max_position_embeddings


def build_model(options: ModelOptions, siglip: bool, cache_dir: str | None, resuming: bool) -> BuiltModel:
    architecture, (vision, text) = read_architecture(options, siglip, cache_dir), tower_places(options, cache_dir)
    stored = [None if resuming or options.pretrained or lacks_weights(place) else place for place in (vision, text)]
    if any(stored) and not all(stored):
        log.warning(f"{text if stored[0] else vision} has no weights, so that encoder starts from random weights.")
    with transformers_errors(options.model) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer or text, cache_dir=cache_dir)
        processor = _image_processor(vision, architecture, options, cache_dir)
        change = Change(kept_text_positions=options.keep_text_positions)
        model = _assemble(architecture, *stored, cache_dir=cache_dir, joined=bool(options.vision_model), change=change)
    if options.pretrained and not resuming:
        load_weights(model, weights_file(options.pretrained), change)
    elif stored[1] and options.force_context_length:
        published = read_architecture(options.model_copy(update={"force_context_length": None}), siglip, cache_dir)
        before = _context_length(model, published, tokenizer)
        if published["text_config"].get("model_type") in _STRETCHABLE:
            before = min(before, _positions_of(published["text_config"]))
        judge_text_change(model, before, _context_length(model, architecture, tokenizer), change)
    weights = options.pretrained or (options.model if any(stored) else None)
    built = _complete(model, tokenizer, processor, architecture, weights)
    if architecture["model_type"] not in _KINDS:
        with transformers_errors(options.model):
            require_same_embeddings(whole_config(architecture), model, built.tokenizer, built.preprocess["size"])
    return built


def build_skeleton(options: ModelOptions, device: str, cache_dir: str | None) -> Skeleton:
    architecture = read_architecture(options, False, cache_dir)
    with transformers_errors(options.model):
        processor = _image_processor(tower_places(options, cache_dir)[0], architecture, options, cache_dir)
        with torch.device(device):
            model = _assemble(architecture)
    preprocess = preprocess_of(processor)
    if naflex.takes_patches(architecture):
        preprocess = naflex.largest_shape(processor.max_num_patches, processor.patch_size, options)
    return Skeleton.of(model, preprocess, _context_length(model, architecture, None))


def rebuild_model(description: Json, companions: Path, origin: str, sizes: ModelOptions) -> BuiltModel:
    architecture = _at_forced_sizes(description["model_cfg"], sizes)
    with transformers_errors(origin) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(companions)
        processor = transformers.AutoImageProcessor.from_pretrained(companions)
        _set_seq_len(processor, architecture)
        if side := _forced_side(sizes):
            apply_image_options(processor, ModelOptions(), side)
        return _complete(_assemble(architecture), tokenizer, processor, architecture, origin)


def whole_config(architecture: Json) -> "PretrainedConfig":
    """transformers' configuration, at the forced image size."""
    import transformers

    settings = copy.deepcopy(naflex.without_naflex(architecture))
    size = settings.pop("clipmill", {}).get("image_size")
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    _force_side(config.vision_config, size)
    return config


def read_image_encoder(options: ModelOptions, cache_dir: str | None) -> Json:
    """The image tower of `--vision-model` or `--model` alone: `config`, `forced_side` and the preprocessing."""
    place, side = image_place(options, cache_dir), _forced_side(options)
    with transformers_errors(place):
        processor = _image_processor(place, {"clipmill": {"image_size": side}}, options, cache_dir)
    config = tower_config(place, "vision_config", cache_dir)
    return as_json({"config": config, "forced_side": side, **preprocess_of(processor)})


def build_image_encoder(
    described: Json, options: ModelOptions | None, cache_dir: str | None
) -> tuple["PreTrainedModel", bool]:
    """And whether it has loaded weights, which it does if the `options` are given and name any."""
    place = options and image_place(options, cache_dir)
    place = None if not place or lacks_weights(place) else place
    with transformers_errors(place or "of the encoder") as transformers:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(described["config"]))
        _force_side(config, described["forced_side"])
        return _create(transformers.AutoModel, config, place, cache_dir).train(), place is not None


def _forced_side(options: ModelOptions) -> int | None:
    if len(set(options.force_image_size or ())) > 1:
        raise InputError("A transformers model takes one number for --force-image-size.")
    return options.force_image_size[0] if options.force_image_size else None


def _force_side(tower: "PretrainedConfig", side: int | None) -> None:
    # DINOv2 and its kin interpolate their positions in every call.
    if side and hasattr(tower, "image_size") and "dino" not in tower.model_type:
        tower.image_size = side


def _image_processor(place: str, architecture: Json, options: ModelOptions, cache_dir: str | None) -> ImageProcessor:
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(place, cache_dir=cache_dir)
    _set_seq_len(processor, architecture)
    apply_image_options(processor, options, architecture["clipmill"].get("image_size"))
    return processor


def _set_seq_len(processor: ImageProcessor, architecture: Json) -> None:
    if naflex.takes_patches(architecture):
        processor.max_num_patches = architecture[naflex.NAFLEX]["seq_len"]
    elif cuts_patches(processor):
        raise InputError("A NaFlex image encoder works only within its whole model, as in --model hf:NAME.")


def _assemble(
    architecture: Json,
    vision: str | None = None,
    text: str | None = None,
    *,
    cache_dir: str | None = None,
    joined: bool = False,
    change: Change | None = None,
) -> TransformersModel:
    """With weights from the places given, or else random ones."""
    import transformers

    config = whole_config(architecture)
    if config.model_type != DUAL or (vision and not joined):
        whole = _create(transformers.AutoModel, config, vision, cache_dir, change)
        towers = whole.vision_model, whole.text_model
        projections = None if config.model_type in SIGLIPS else (whole.visual_projection, whole.text_projection)
        scale, bias = whole.logit_scale, getattr(whole, "logit_bias", None)
    else:
        towers = tuple(
            _create(
                getattr(transformers, _TOWER_CLASSES.get(part.model_type, "AutoModel")), part, place, cache_dir, change
            )
            for part, place in ((config.vision_config, vision), (config.text_config, text))
        )
        image, words = (nn.Linear(width_of(tower), config.projection_dim, bias=False) for tower in towers)
        projections, bias = (image, words), None
        scale = nn.Parameter(torch.tensor(math.log(10 if "logit_bias" in architecture["clipmill"] else 1 / 0.07)))
    if "logit_bias" in architecture["clipmill"]:
        bias = nn.Parameter(torch.tensor(architecture.get("logit_bias", -10.0)))
    return TransformersModel(towers, projections, scale, bias).train()


def _create(
    kind: type["PreTrainedModel"],
    config: "PretrainedConfig",
    place: str | None,
    cache_dir: str | None,
    change: Change | None = None,
) -> "PreTrainedModel":
    if place is None:
        return kind.from_config(config, dtype=torch.float32) if hasattr(kind, "from_config") else kind(config)
    settings = {"cache_dir": cache_dir, "dtype": torch.float32, "output_loading_info": True}
    model, report = kind.from_pretrained(place, config=config, ignore_mismatched_sizes=True, **settings)
    resized = sorted(name for name, *_ in report["mismatched_keys"])
    # A classifier's checkpoint has no pooling layer, which then starts anew like the projection after it.
    lost = [name for name in (*report["missing_keys"], *resized) if "pooler" not in name]
    if lost := sorted(name for name in lost if name not in resized or name not in position_tables(model)):
        raise InputError(f"{place} lacks these weights, or has them in other shapes:{listing(lost, 3)}")
    if resized:
        saved = kind.from_pretrained(place, config=_at_saved_sizes(config, place, cache_dir), **settings)[
            0
        ].state_dict()
        tables = resize_weights(model, {name: saved[name] for name in resized}, change or Change())
        model.load_state_dict(tables, strict=False)
    return model


def _at_saved_sizes(config: "PretrainedConfig", place: str, cache_dir: str | None) -> "PretrainedConfig":
    """For a whole model's configuration, or a tower's."""
    original, stored = copy.deepcopy(config), config_of(place, cache_dir)
    for part, name in (("vision_config", "image_size"), ("text_config", "max_position_embeddings")):
        if hasattr(tower := getattr(original, part, original), name):
            setattr(tower, name, stored.get(part, stored).get(name, getattr(type(tower)(), name)))
    return original


def _context_length(model: TransformersModel, architecture: Json, tokenizer: "PreTrainedTokenizerBase") -> int:
    most = getattr(model.text_model.config, "max_position_embeddings", 1 << 20)
    parts = model.text_model.named_modules()
    positions = next((part for name, part in parts if name.endswith("embeddings.position_embeddings")), None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:  # RoBERTa counts on from there
        most -= padding + 1
    usual = _USUAL_CONTEXT if architecture["model_type"] == DUAL else most
    length = architecture["clipmill"].get("context_length") or min(
        usual, most, getattr(tokenizer, "model_max_length", most)
    )
    if length > most:
        can_stretch = model.text_model.config.model_type in _STRETCHABLE
        cure = ", or stretch them with --keep-text-positions 20" if can_stretch else ""
        raise InputError(f"The text encoder has only {most} positions. Lower --max-seq-length{cure}.")
    return length


def _complete(
    model: TransformersModel,
    tokenizer: "PreTrainedTokenizerBase",
    processor: ImageProcessor,
    architecture: Json,
    weights: str | None,
) -> BuiltFromTransformers:
    tokenizer = with_trained_case(tokenizer, model.text_model)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if len(tokenizer) > (known := model.text_model.config.vocab_size):
        raise InputError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the text encoder {known:,}. Check --tokenizer."
        )
    misfit = fit_transformers_pooling(model.text_model, tokenizer)
    tokenizer.model_max_length = _context_length(model, architecture, tokenizer)
    tokenizer.init_kwargs.pop("max_length", None)  # a processor would pad and cut to that instead
    # CLIP's tower is causal, and SigLIP's was trained to attend to its padding.
    if not model.text_model.config.model_type.startswith(("clip", "siglip")):
        model.mask_token = tokenizer.pad_token_id
    model.pools_first_token = architecture["model_type"] != DUAL
    words = TransformersTokenizer(tokenizer, tokenizer.model_max_length)
    return BuiltFromTransformers(model, words, architecture, weights, processor, misfit=misfit)


def _process(processor: ImageProcessor, resize_mode: str, image: Image.Image) -> Tensor:
    return processor(images=within_aspect(visible_rgb(image), resize_mode), return_tensors="pt")["pixel_values"][0]
