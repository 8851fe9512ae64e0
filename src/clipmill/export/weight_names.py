"""The names that transformers' CLIP and SigLIP have for open_clip's weights."""

import re

# Every rule that matches applies, in this order.
_RENAMED = (
    (r"^visual\.(conv1|trunk\.patch_embed\.proj)", "vision_model.embeddings.patch_embedding"),
    (r"^visual\.class_embedding", "vision_model.embeddings.class_embedding"),
    (r"^visual\.(positional_embedding|trunk\.pos_embed)", "vision_model.embeddings.position_embedding.weight"),
    (r"^visual\.ln_pre", "vision_model.pre_layrnorm"),
    (r"^visual\.(ln_post|trunk\.norm)", "vision_model.post_layernorm"),
    (r"^visual\.proj$", "visual_projection.weight"),
    (r"^visual\.(transformer\.resblocks|trunk\.blocks)", "vision_model.encoder.layers"),
    (r"^visual\.trunk\.attn_pool", "vision_model.head"),
    (r"\.head\.latent", ".head.probe"),
    (r"\.head\.proj", ".head.attention.out_proj"),
    (r"\.head\.norm", ".head.layernorm"),
    (r"^(text\.)?token_embedding", "text_model.embeddings.token_embedding"),
    (r"^(text\.)?positional_embedding", "text_model.embeddings.position_embedding.weight"),
    (r"^(text\.)?ln_final", "text_model.final_layer_norm"),
    (r"^text\.text_projection\.", "text_model.head."),
    (r"^(text\.)?text_projection$", "text_projection.weight"),
    (r"^(text\.)?transformer\.resblocks", "text_model.encoder.layers"),
    (r"\.(?:ln_|norm)(\d)", r".layer_norm\1"),
    (r"\.c_fc", ".fc1"),
    (r"\.c_proj", ".fc2"),
    (r"\.attn\.qkv\.", ".attn.in_proj_"),
    (r"\.attn\.proj\.", ".attn.out_proj."),
    (r"\.attn\.", ".self_attn."),
)


def transformers_names(name: str) -> list[str]:
    """One name, or for a fused projection those of its query, key and value."""
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return [name.replace("in_proj_", f"{letter}_proj.") for letter in "qkv"] if "in_proj_" in name else [name]


def is_transposed(name: str) -> bool:
    """open_clip keeps its projections as bare matrices."""
    return name.endswith((".proj", "text_projection"))
