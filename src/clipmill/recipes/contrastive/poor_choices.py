"""Options under which contrastive training runs, but learns little or nothing."""

from collections.abc import Iterator

from clipmill.contracts import Json
from clipmill.models.factory import has_logit_bias, is_generative
from clipmill.options.common import CommonOptions


def poor_choices(config: CommonOptions, architecture: Json) -> Iterator[str]:
    if has_logit_bias(architecture) and not config.siglip:
        yield f"{config.model} has a logit bias, as SigLIP models do, but trains with CLIP's loss: see --siglip."
    if config.global_batch_size == 1:
        yield (
            "A batch of 1 has no negatives, so the contrastive loss teaches nothing. Raise --batch-size, or if memory "
            "is short, add --global-batch-size 64: gradient accumulation keeps all negatives."
        )
    # A decoder trains all the same, and so do the new projections of joined encoders.
    if _locks_both_towers(config) and not is_generative(architecture) and not config.vision_model:
        yield (
            "Both towers are frozen, so only the logit scale trains, and no embedding will change. Unfreeze "
            "some layers of one tower: see --lock-image-unlocked-groups and --lock-text-unlocked-layers."
        )


def _locks_both_towers(config: CommonOptions) -> bool:
    image = config.lock_image and not config.lock_image_unlocked_groups
    text = config.lock_text and not config.lock_text_unlocked_layers and config.lock_text_freeze_layer_norm
    return (image or config.image_lr == 0) and (text or config.text_lr == 0)
