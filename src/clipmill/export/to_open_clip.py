"""transformers' CLIP and SigLIP as open_clip's models."""

import math
from pathlib import Path

import open_clip
import torch
from open_clip.tokenizer import SimpleTokenizer
from torch import Tensor

from clipmill.contracts import Json
from clipmill.errors import InputError
from clipmill.export.weight_names import is_transposed, transformers_names
from clipmill.models.from_transformers import BuiltFromTransformers
from clipmill.models.tokenizer_fit import pools_at_highest_token
from clipmill.towers.tower import LibraryModule

_KINDS = ("clip", "metaclip_2", "siglip")
_TANH = ("gelu_pytorch_tanh", "gelu_new")
_TIMM_ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", **dict.fromkeys(_TANH, "gelu_tanh")}
_TIMM_SIGLIP, _TIMM_EPSILON = "vit_base_patch16_siglip_224", 1e-6


def require_convertible(built: BuiltFromTransformers) -> None:
    if obstacle := _obstacle(built):
        raise InputError(f"open_clip cannot express {obstacle}. Export with --format transformers.")


def convert(built: BuiltFromTransformers, folder: Path) -> tuple[Json, dict[str, Tensor]]:
    """open_clip's `model_cfg` and weights. Writes the tokenizer's files, unless it is open_clip's own."""
    architecture = _architecture(built)
    with torch.device("meta"):
        kind = open_clip.CustomTextCLIP if architecture.get("custom_text") else open_clip.CLIP
        blank = kind(**{name: value for name, value in architecture.items() if name != "custom_text"})
    if not _has_clips_vocabulary(built):
        built.tokenizer.inner.save_pretrained(folder)
        architecture["text_cfg"]["hf_tokenizer_name"] = "."  # for local-dir: open_clip reads the folder, by any name
    stored = built.model.state_dict()
    for part in ("weight", "bias"):  # SigLIP's pooling head is fused otherwise in timm
        if (fused := stored.get(f"vision_model.head.attention.in_proj_{part}")) is not None:
            query, rest = fused.tensor_split([len(fused) // 3])
            stored |= {f"vision_model.head.q.{part}": query, f"vision_model.head.kv.{part}": rest}
    positions = "text_model.embeddings.position_embedding.weight"
    stored[positions] = stored[positions][: built.tokenizer.context_length]
    weights = {}
    for name, wanted in blank.state_dict().items():
        tensor = torch.cat([torch.atleast_1d(stored[each]) for each in transformers_names(name)])
        weights[name] = (tensor.T if is_transposed(name) else tensor).reshape(wanted.shape)
    return architecture, weights


def _obstacle(built: BuiltFromTransformers) -> str | None:
    if (kind := built.architecture["model_type"]) not in _KINDS:
        return f"transformers' {kind} models"
    vision, text, is_siglip = built.model.vision_model.config, built.model.text_model.config, kind == "siglip"
    activations = {vision.hidden_act, text.hidden_act}
    resized = {side for side in dict(built.image_processor.size).values() if side}
    obstacles = {
        f"the activations {' and '.join(sorted(activations))}": not activations <= _TIMM_ACTIVATIONS.keys()
        or ("quick_gelu" in activations and len(activations) > 1),
        "an image processor that resizes to another size than it crops": resized != {*built.preprocess["size"]},
        f"a SigLIP image tower with layer_norm_eps {vision.layer_norm_eps:g}": is_siglip
        and vision.layer_norm_eps != _TIMM_EPSILON,
    }
    return next((name for name, is_present in obstacles.items() if is_present), None)


def _architecture(built: BuiltFromTransformers) -> Json:
    model = built.model
    vision, text = model.vision_model.config, model.text_model.config
    words = {"vocab_size": text.vocab_size, "context_length": built.tokenizer.context_length}
    architecture = {
        "embed_dim": model.embed_dim,
        "quick_gelu": text.hidden_act == "quick_gelu",
        "text_cfg": _blocks(text) | words | {"heads": text.num_attention_heads},
    }
    if model.logit_bias is not None:
        architecture["init_logit_bias"] = -10.0
    if built.architecture["model_type"] == "siglip":
        architecture["text_cfg"] |= {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
        return architecture | {"custom_text": True, "vision_cfg": _timm_tower(vision)}
    if not pools_at_highest_token(model.text_model):
        architecture["text_cfg"] |= {"pool_type": "eos", "eos_id": text.eos_token_id}
    patches = {"image_size": vision.image_size, "patch_size": vision.patch_size}
    heads = {"head_width": vision.hidden_size // vision.num_attention_heads}
    return architecture | {"vision_cfg": _blocks(vision) | patches | heads}


def _blocks(config: LibraryModule) -> Json:
    return {
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "mlp_ratio": _mlp_ratio(config),
        "norm_kwargs": {"eps": config.layer_norm_eps},
        **({"act_kwargs": {"approximate": "tanh"}} if config.hidden_act in _TANH else {}),
    }


def _timm_tower(config: LibraryModule) -> Json:
    shape = {
        "img_size": config.image_size,
        "patch_size": config.patch_size,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "mlp_ratio": _mlp_ratio(config),
        "act_layer": _TIMM_ACTIVATIONS[config.hidden_act],
    }
    head = {"timm_pool": "map", "timm_proj": "none"}
    return {"image_size": config.image_size, "timm_model_name": _TIMM_SIGLIP, **head, "timm_model_kwargs": shape}


def _mlp_ratio(config: LibraryModule) -> float:
    """Both libraries round the product down."""
    ratio = config.intermediate_size / config.hidden_size
    return ratio if int(ratio * config.hidden_size) == config.intermediate_size else math.nextafter(ratio, math.inf)


def _has_clips_vocabulary(built: BuiltFromTransformers) -> bool:
    """Then the export loads without transformers. Only the names of the two special tokens differ."""
    if built.architecture["model_type"] != "clip" or len(built.tokenizer.inner) != open_clip.CLIPTextCfg.vocab_size:
        return False
    own, vocabulary = SimpleTokenizer(), built.tokenizer.inner.get_vocab()
    return all(vocabulary.get(token) == number for token, number in own.encoder.items() if number < own.sot_token_id)
