"""transformers' folders: a model of that library in its own class, or open_clip's ViT as a `CLIPModel`."""

from pathlib import Path
from typing import TYPE_CHECKING

import open_clip
import open_clip.transformer as stock
import torch
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer
from PIL import Image
from torch import Tensor, nn

from clipmill.contracts import Json
from clipmill.errors import InputError
from clipmill.export.export_format import ExportFormat
from clipmill.export.weight_names import is_transposed, transformers_names
from clipmill.models.built_model import BuiltModel
from clipmill.models.from_transformers import DUAL, BuiltFromTransformers, whole_config
from clipmill.models.image_processors import FILTERS, ImageProcessor, cuts_patches
from clipmill.models.tokenizer_fit import pools_at_end_token
from clipmill.models.transformers_files import transformers_errors
from clipmill.terminal import log
from clipmill.towers.tower import LibraryModule, TextTokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

USAGE = """\
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
inputs = processor(text=texts, images=images, padding="max_length", truncation=True, return_tensors="pt")
outputs = model(**inputs)  # image_embeds, text_embeds"""
NAFLEX_USAGE = """\
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
# Call its two parts. The whole processor takes 256 patches, whatever number was saved with this model.
patches = processor.image_processor(images, return_tensors="pt")
tokens = processor.tokenizer(texts, padding="max_length", padding_side="right", truncation=True, return_tensors="pt")
outputs = model(input_ids=tokens["input_ids"], **patches)  # image_embeds, text_embeds"""


def check(built: BuiltModel) -> None:
    with transformers_errors("for transformers"):
        if isinstance(built, BuiltFromTransformers):
            _own_config(built)
        else:
            _clip_config(built)


def write(built: BuiltModel, folder: Path) -> None:
    with transformers_errors("for transformers") as transformers:
        if isinstance(built, BuiltFromTransformers):
            config, weights = _own_config(built), built.model.state_dict()
            tokenizer, image_processor = built.tokenizer.inner, built.image_processor
        else:
            config, weights = _clip_config(built), _clip_weights(built.model.state_dict())
            tokenizer, image_processor = _clip_tokenizer(built.tokenizer), _clip_image_processor(built.preprocess)
        if config.model_type not in ("siglip", "siglip2") and "logit_bias" in weights:
            config.logit_bias = float(weights.pop("logit_bias"))
            log.warning("This class has no logit bias, so it is only noted in config.json. Embeddings are unaffected.")
        model = transformers.AutoModel.from_config(config, dtype=torch.float32)
        model.load_state_dict(weights)
        model.save_pretrained(folder)
        transformers.PROCESSOR_MAPPING[type(config)](image_processor, tokenizer).save_pretrained(folder)
        image_processor.save_pretrained(folder)  # where earlier releases look for it


def embed(folder: Path, images: list[Image.Image], texts: list[str]) -> tuple[Tensor, Tensor]:
    with transformers_errors(str(folder)) as transformers:
        processor = transformers.AutoProcessor.from_pretrained(folder)
        settings = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        if cuts_patches(processor.image_processor):
            inputs = dict(processor.image_processor(images, return_tensors="pt"))
            inputs["input_ids"] = processor.tokenizer(texts, padding_side="right", **settings)["input_ids"]
        else:
            inputs = processor(text=texts, images=images, **settings)
        outputs = transformers.AutoModel.from_pretrained(folder)(**inputs)
    return outputs.image_embeds, outputs.text_embeds


def _own_config(built: BuiltFromTransformers) -> "PretrainedConfig":
    config, model = whole_config(built.architecture), built.model
    if pools_at_end_token(model.text_model):
        config.text_config.eos_token_id = model.text_model.config.eos_token_id  # it may have been corrected
    if config.model_type == DUAL:
        inputs = torch.zeros(1, 3, *built.preprocess["size"]), built.tokenizer(["a"])
        for tower, sample in zip((model.vision_model, model.text_model), inputs, strict=True):
            pooled = getattr(tower(sample), "pooler_output", None)
            if pooled is None or pooled.ndim != 2 or not hasattr(tower.config, "hidden_size"):
                raise InputError(
                    f"VisionTextDualEncoderModel cannot hold a {tower.config.model_type} encoder, which has no pooled "
                    "vector of its own. `clipmill.load` opens the run as it is."
                )
        config.clipmill = {"context_length": built.tokenizer.context_length}
    return config


def _clip_config(built: BuiltModel) -> "PretrainedConfig":
    import transformers

    model: LibraryModule = built.model
    tokenizer: LibraryModule = built.tokenizer
    visual, text = model.visual, model if isinstance(model, open_clip.CLIP) else model.text
    if obstacle := _obstacle(model, text, built.preprocess, tokenizer):
        raise InputError(f"transformers' CLIPModel cannot express {obstacle}. Export with --format open_clip.")

    def tower(transformer: LibraryModule) -> Json:
        block = transformer.resblocks[0]
        activation = "quick_gelu"
        if isinstance(block.mlp.gelu, nn.GELU):
            activation = "gelu" if block.mlp.gelu.approximate == "none" else "gelu_pytorch_tanh"
        return {
            "hidden_size": block.mlp.c_fc.in_features,
            "intermediate_size": block.mlp.c_fc.out_features,
            "num_hidden_layers": len(transformer.resblocks),
            "num_attention_heads": block.attn.num_heads,
            "layer_norm_eps": block.ln_1.eps,
            "hidden_act": activation,
            "projection_dim": model.embed_dim,
        }

    words = {
        "vocab_size": text.token_embedding.num_embeddings,
        "max_position_embeddings": len(text.positional_embedding),
    }
    words |= {"bos_token_id": tokenizer.sot_token_id, "eos_token_id": tokenizer.eot_token_id, "pad_token_id": None}
    pictures = {"image_size": visual.image_size[0], "patch_size": visual.patch_size[0]}
    return transformers.CLIPConfig(
        vision_config=tower(visual.transformer) | pictures,
        text_config=tower(text.transformer) | words,
        projection_dim=model.embed_dim,
    )


def _obstacle(model: LibraryModule, text: LibraryModule, preprocess: Json, tokenizer: TextTokenizer) -> str | None:
    visual = model.visual
    if type(visual) is not stock.VisionTransformer:
        return f"a {type(getattr(visual, 'trunk', visual)).__name__} image tower"
    if text is not model and type(text) is not stock.TextTransformer:
        return f"a {type(text).__name__} text tower"
    blocks = [*visual.transformer.resblocks, *text.transformer.resblocks]
    pooling = model.text_pool_type if text is model else text.pool_type
    obstacles = {
        "a decoder for captions": hasattr(model, "text_decoder"),
        "custom attention blocks": any(type(block) is not stock.ResidualAttentionBlock for block in blocks),
        "layer scale": any(not isinstance(block.ls_1, nn.Identity) for block in blocks),
        "an image tower that does not pool its class token": visual.attn_pool is not None or visual.pool_type != "tok",
        "an image tower without its first norm": isinstance(visual.ln_pre, nn.Identity),
        "images or patches that are not square": len({*visual.image_size}) + len({*visual.patch_size}) > 2,
        "a text tower that is not causal": text.attn_mask is None,
        "a text tower that does not pool its end token": pooling not in ("argmax", "eos"),
        "a text projection with a bias, or none": not isinstance(text.text_projection, nn.Parameter),
        "the resize mode `longest`": preprocess["resize_mode"] == "longest",
        f"the tokenizer {type(tokenizer).__name__}": not isinstance(tokenizer, SimpleTokenizer | HFTokenizer),
    }
    return next((name for name, is_present in obstacles.items() if is_present), None)


def _clip_weights(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        names = transformers_names(name)
        parts = tensor.chunk(len(names)) if len(names) > 1 else [tensor.T if is_transposed(name) else tensor]
        weights |= dict(zip(names, parts, strict=True))
    return weights


def _clip_tokenizer(tokenizer: LibraryModule) -> "PreTrainedTokenizerBase":
    import transformers

    if isinstance(tokenizer, HFTokenizer):
        tokenizer.tokenizer.model_max_length = tokenizer.context_length
        return tokenizer.tokenizer
    special = {tokenizer.sot_token_id: "<|startoftext|>", tokenizer.eot_token_id: "<|endoftext|>"}
    vocabulary = {special.get(number, token): number for token, number in tokenizer.encoder.items()}
    return transformers.CLIPTokenizer(vocabulary, list(tokenizer.bpe_ranks), model_max_length=tokenizer.context_length)


def _clip_image_processor(preprocess: Json) -> ImageProcessor:
    import transformers

    square = dict(zip(("height", "width"), preprocess["size"], strict=True))
    squashes = preprocess["resize_mode"] == "squash"
    return transformers.CLIPImageProcessor(
        size=square if squashes else {"shortest_edge": square["height"]},
        do_center_crop=not squashes,
        crop_size=square,
        resample=FILTERS.get(preprocess["interpolation"], FILTERS["bicubic"]),
        image_mean=preprocess["mean"],
        image_std=preprocess["std"],
    )


TRANSFORMERS_FORMAT = ExportFormat("transformers", "config.json", USAGE, check, write, embed, naflex_usage=NAFLEX_USAGE)
