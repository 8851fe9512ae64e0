"""The options of contrastive training."""

from collections.abc import Iterator
from typing import Annotated, Self

from clipmill.errors import InputError
from clipmill.options.base import Defaults, NoEffect, Options, option, refuse_changed, require_together
from clipmill.options.common import CommonOptions
from clipmill.options.groups import GroupOptions
from clipmill.options.values import ONE_OR_MORE, Amount, PositiveAmounts
from clipmill.recipes.shared.options import TeacherOptions, TokenLossOptions


class CocaOptions(TokenLossOptions):
    coca_caption_loss_weight: Amount = option(2.0, "Weight of a CoCa model's caption loss")
    coca_contrastive_loss_weight: Amount = option(1.0, "Weight of a CoCa model's contrastive loss")
    caption_z_loss_weight: Amount = option(0.0, "Weight of CoCa's z-loss, the mean squared log-sum-exp of the logits")
    text_attention_mask: bool = option(True, "For CoCa, find the padding by each caption's length, not by its token")


class DistillationOptions(Options):
    distill_loss_weights: Annotated[tuple[Amount, ...], ONE_OR_MORE] = option(
        (1.0, 1.0), "Weights of the contrastive and the distillation loss (default: 1 1)"
    )
    distill_logit_scale: PositiveAmounts | None = option(
        None, "Logit scale of the teachers, such as 100: one for all, or one for each (default: their own)"
    )


class ContrastiveOptions(GroupOptions, CocaOptions, DistillationOptions, TeacherOptions, CommonOptions):
    """image-text pairs, with the CLIP or SigLIP loss; also distillation and CoCa"""

    @classmethod
    def recipe_defaults(cls, config: Self) -> Defaults:
        require_together(config, {"distill_pretrained": "distill_model"})
        _check_distillation(config)
        return {}

    @classmethod
    def without_effect(cls, config: Self) -> Iterator[NoEffect]:
        if not config.distill_loss_weights[0]:
            yield NoEffect(["group_key"], "on the loss while the first of --distill-loss-weights is 0")


def _check_distillation(config: ContrastiveOptions) -> None:
    if not config.distill_model:
        refuse_changed(config, DistillationOptions.model_fields, "needs a teacher. Add --distill-model, or remove it.")
    if len(config.distill_loss_weights) != 2 or not any(config.distill_loss_weights):
        raise InputError(
            "--distill-loss-weights takes two numbers that are not both 0: the weight of the contrastive loss, "
            "and that of the distillation loss."
        )
    if config.distill_model and len(config.distill_logit_scale or ()) > 1:
        raise InputError("--distill-model names one teacher, so give --distill-logit-scale one number.")
