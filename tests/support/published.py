"""Tiny models in transformers' format, made and used by transformers alone."""

import torch
import transformers

from tests.support.samples import word_tokenizer

TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 16, "patch_size": 4}


def tiny_transformers_model(folder, kind):
    """`siglip`, or `clip` and the other types with its layout."""
    size = word_tokenizer(folder)
    text = TOWER | {"vocab_size": size, "max_position_embeddings": 12}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": size - 1}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=12)
    if kind in ("altclip", "chinese_clip"):
        text |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 13}
        text |= {"project_dim": 12, "initializer_range": 0.5}
    if kind != "siglip":
        config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=VISION, projection_dim=8)
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 18}, crop_size=16)
    else:
        config = transformers.SiglipConfig(text_config=text, vision_config=VISION)
        images = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.PROCESSOR_MAPPING[type(config)](images, tokenizer).save_pretrained(folder)
    return f"hf:{folder}"


def tiny_encoders(folder, text_kind="bert", vision_kind="vit", dropout=0.0):
    """The options that join them."""
    torch.manual_seed(0)
    text = TOWER | {"vocab_size": word_tokenizer(folder / "text"), "max_position_embeddings": 40, "pad_token_id": 0}
    text |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    vision = {"hidden_sizes": [4, 8], "depths": [1, 2], "embedding_size": 4} if vision_kind == "resnet" else VISION
    vision = vision | {"hidden_dropout_prob": dropout}
    for name, kind, settings in (("text", text_kind, text), ("vision", vision_kind, vision)):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).save_pretrained(
            folder / name
        )
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=0.4).save_pretrained(folder / "vision")
    return {"model": None, "vision_model": folder / "vision", "text_model": folder / "text", "projection_dim": 8}


@torch.no_grad()
def embed_with_transformers(folder, images, texts, **settings):
    model, processor = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    inputs = processor(text=texts, images=images, padding="max_length", truncation=True, return_tensors="pt")
    outputs = model(**inputs, **settings)
    return outputs.image_embeds, outputs.text_embeds


@torch.no_grad()
def embed(loaded, images, texts):
    model, transform, tokenizer = loaded
    pictures = torch.stack(list(map(transform, images)))
    if not hasattr(model, "encode_text"):  # a captioner
        return model.encode_image(pictures), model(pictures[[0] * len(texts)], tokenizer(texts).clamp(min=0))
    return model.encode_image(pictures, normalize=True), model.encode_text(tokenizer(texts), normalize=True)
