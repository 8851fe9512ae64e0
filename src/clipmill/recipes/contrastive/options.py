"""The options of contrastive training."""

from collections.abc import Iterator
from typing import Annotated, Self

from clipmill.errors import InputError
from clipmill.options.base import Defaults, NoEffect, Options, option, refuse_changed, require_together
from clipmill.options.common import CommonOptions
from clipmill.options.groups import GroupOptions
from clipmill.options.matryoshka import MatryoshkaOptions
from clipmill.options.paths import absolute
from clipmill.options.values import ONE_OR_MORE, Amount, FilePaths, PositiveAmounts
from clipmill.recipes.shared.options import TeacherOptions, TokenLossOptions


class CocaOptions(TokenLossOptions):
    coca_caption_loss_weight: Amount = option(2.0, "Weight of a CoCa model's caption loss")
    coca_contrastive_loss_weight: Amount = option(1.0, "Weight of a CoCa model's contrastive loss")
    caption_z_loss_weight: Amount = option(0.0, "Weight of CoCa's z-loss, the mean squared log-sum-exp of the logits")
    text_attention_mask: bool = option(True, "For CoCa, find the padding by each caption's length, not by its token")


class DistillationOptions(Options):
    teacher_embeddings: FilePaths | None = option(
        None,
        "Distil from these stores of teacher embeddings, which `embed --views K` wrote, with no teacher in memory. "
        "With several, the target is the mean of their softmaxes",
    )
    distill_loss_weights: Annotated[tuple[Amount, ...], ONE_OR_MORE] = option(
        (1.0, 1.0),
        "Weights of the contrastive loss and the distillation loss. 0 1 learns from the teachers alone",
    )
    distill_logit_scale: PositiveAmounts | None = option(
        None,
        "Logit scale (inverse temperature) of the teachers, such as 100: one for all, or one for each (default: "
        "their own)",
    )


class ContrastiveOptions(
    GroupOptions, MatryoshkaOptions, CocaOptions, DistillationOptions, TeacherOptions, CommonOptions
):
    """image-text pairs, with the CLIP or SigLIP loss; also distillation and CoCa"""

    @classmethod
    def recipe_defaults(cls, config: Self) -> Defaults:
        require_together(config, {"distill_pretrained": "distill_model"})
        _check_distillation(config)
        return _views_of_stores(config) if config.teacher_embeddings else {}

    @classmethod
    def without_effect(cls, config: Self) -> Iterator[NoEffect]:
        if not config.distill_loss_weights[0]:
            yield NoEffect(["group_key"], "on the loss while the first of --distill-loss-weights is 0")


def _check_distillation(config: ContrastiveOptions) -> None:
    if config.distill_model and config.teacher_embeddings:
        raise InputError("Give --distill-model or --teacher-embeddings, not both. `clipmill embed` stores any teacher.")
    teachers = 1 if config.distill_model else len(config.teacher_embeddings or ())
    if not teachers:
        cure = "Add --distill-model or --teacher-embeddings, or remove it"
        refuse_changed(config, ("distill_loss_weights", "distill_logit_scale"), f"needs a teacher. {cure}.")
    if len(config.distill_loss_weights) != 2 or not any(config.distill_loss_weights):
        raise InputError(
            "--distill-loss-weights takes two numbers that are not both 0: the weight of the contrastive loss, "
            "and that of the distillation loss."
        )
    if config.distill_logit_scale and len(config.distill_logit_scale) not in (1, teachers):
        raise InputError(f"Give --distill-logit-scale one number, or one for each of the {teachers} teacher(s).")


def _views_of_stores(config: ContrastiveOptions) -> Defaults:
    from clipmill.embeddings.views import StoredViews  # pyarrow would slow down --help

    reason = "changes the crops, which must be those that --teacher-embeddings has. Remove it."
    refuse_changed(config, ("aug_ramp_start", "aug_ramp_epochs", "scaled_decoding"), reason)
    stores = [StoredViews.described_in(absolute(folder)) for folder in config.teacher_embeddings or ()]
    return {"views": min(each.count for each in stores), "aug_cfg": stores[0].augmentation}
