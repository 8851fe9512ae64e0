"""transformers' other models with CLIP's layout, such as Chinese-CLIP, MetaCLIP 2 and AltCLIP.

No list names them. A type is accepted if it has CLIP's parts, and if our towers give its own forward pass's embeddings.
"""

from typing import TYPE_CHECKING

import torch
from torch import nn

from clipmill.errors import InputError
from clipmill.towers.dual_encoder import EXAMPLE_CAPTIONS
from clipmill.towers.tower import evaluation_mode
from clipmill.towers.transformers_towers import TransformersModel, TransformersTokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_PARTS = ("vision_model", "text_model", "visual_projection", "text_projection", "logit_scale")
_TOLERANCE = 1e-4


def require_clip_layout(config: "PretrainedConfig", name: str) -> None:
    whole = _without_weights(config)
    parts = {key.partition(".")[0] for key in whole.state_dict()}
    obstacles = [f"has no {part}" for part in _PARTS if part not in parts]
    obstacles += [f"also has a {part}" for part in sorted(parts.difference(_PARTS))]
    if not obstacles and not all(
        isinstance(each, nn.Linear) for each in (whole.visual_projection, whole.text_projection)
    ):
        obstacles.append("has a projection that is not linear")
    if obstacles:
        raise InputError(
            f"{name} is a {config.model_type} model, which does not have CLIP's layout: it {obstacles[0]}. "
            "Choose another model, or join two encoders with --vision-model and --text-model."
        )


@torch.no_grad()
def require_same_embeddings(
    config: "PretrainedConfig", model: TransformersModel, tokenizer: TransformersTokenizer, size: list[int]
) -> None:
    """Runs the library's class on `model`'s own modules, with the tokenizer's own attention mask."""
    whole = _without_weights(config)
    for part in _PARTS:
        setattr(whole, part, getattr(model, part))
    images = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
    captions = EXAMPLE_CAPTIONS[:2]
    inputs = tokenizer.inner(captions, padding=True, padding_side="right", truncation=True, return_tensors="pt")
    with evaluation_mode(model):
        theirs = whole(pixel_values=images, input_ids=inputs["input_ids"], attention_mask=inputs.get("attention_mask"))
        errors = {
            "image": model.encode_image(images, normalize=True) - theirs.image_embeds,
            "text": model.encode_text(tokenizer(captions), normalize=True) - theirs.text_embeds,
        }
    for side, error in errors.items():
        if not error.abs().max() <= _TOLERANCE:
            raise InputError(
                f"clipmill does not support this {config.model_type} model: its {side} embeddings would differ from "
                f"transformers' by {error.abs().max():.1e}. Choose another model."
            )


def _without_weights(config: "PretrainedConfig") -> "PreTrainedModel":
    import transformers

    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return transformers.AutoModel.from_config(config).eval()
