"""The options of contrastive training."""

from typing import Self

from clipmill.options.base import Defaults, option, require_together
from clipmill.options.common import CommonOptions
from clipmill.options.groups import GroupOptions
from clipmill.options.values import Amount
from clipmill.recipes.shared.options import TeacherOptions, TokenLossOptions


class CocaOptions(TokenLossOptions):
    coca_caption_loss_weight: Amount = option(2.0, "Weight of a CoCa model's caption loss")
    coca_contrastive_loss_weight: Amount = option(1.0, "Weight of a CoCa model's contrastive loss")
    caption_z_loss_weight: Amount = option(0.0, "Weight of CoCa's z-loss, the mean squared log-sum-exp of the logits")
    text_attention_mask: bool = option(True, "For CoCa, find the padding by each caption's length, not by its token")


class ContrastiveOptions(GroupOptions, CocaOptions, TeacherOptions, CommonOptions):
    """image-text pairs, with the CLIP or SigLIP loss; also distillation and CoCa"""

    @classmethod
    def recipe_defaults(cls, config: Self) -> Defaults:
        require_together(config, {"distill_pretrained": "distill_model"})
        return {}
