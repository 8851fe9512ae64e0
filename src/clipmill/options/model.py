"""The options that say which model is built, and which of its parts are trained."""

from typing import Annotated, Literal

from pydantic import field_validator

from clipmill.options.base import Options, option
from clipmill.options.values import (
    ONE_OR_MORE,
    Amount,
    Count,
    Decay,
    EncoderName,
    ModelName,
    PositiveAmount,
    PositiveAmounts,
    PositiveCount,
    ProperShare,
    TagOrFile,
)

FEATURE_CACHE_OPTIONS = ("cache_features", "feature_cache", "feature_cache_gb")


class ModelOptions(Options):
    """Model"""

    model: ModelName = option(
        "RN50",
        "The model to train: an open_clip name, local-dir:DIR, hf-hub:REPO, hf:NAME for a transformers model, or a "
        "run folder to fine-tune",
    )
    vision_model: EncoderName | None = option(None, "An image encoder from transformers or timm, in place of --model")
    text_model: EncoderName | None = option(
        None, "A transformers text encoder, which forms a dual encoder with --vision-model"
    )
    tokenizer: EncoderName | None = option(
        None, "A tokenizer in place of the model's own: a name, or for a caption decoder `words` or file.py:NAME"
    )
    projection_dim: PositiveCount | None = option(
        None, "Embedding width of the dual encoder made of --vision-model and --text-model (default: 512)"
    )
    pretrained: TagOrFile | None = option(
        None,
        "Pretrained weights to start from: an open_clip tag, a file or folder of weights, or a run folder. Without "
        "--model, a run or an export also supplies the model",
    )
    pretrained_image: bool = option(False, "Start a timm image tower from its ImageNet weights")
    force_image_size: Annotated[tuple[PositiveCount, ...], ONE_OR_MORE] | None = option(
        None,
        "Input image size in pixels: one number, or height and width. Pretrained position embeddings are resized to "
        "match",
        min_length=1,
        max_length=2,
    )
    force_context_length: PositiveCount | None = option(
        None, "Context length: the maximum number of tokens in a caption"
    )
    keep_text_positions: PositiveCount | None = option(
        None,
        "When the context length changes, keep the first N text position embeddings and interpolate the rest. "
        "Long-CLIP keeps 20. For a shorter context, the last positions are dropped instead",
    )
    force_quick_gelu: bool = option(False, "Use the QuickGELU activation, which OpenAI's weights need")
    force_patch_dropout: ProperShare | None = option(None, "Fraction of image patches to drop in training")
    force_custom_text: bool = option(
        False, "Build the text tower as a separate module, as open_clip's CustomTextCLIP does"
    )
    image_mean: Annotated[tuple[float, ...], ONE_OR_MORE] | None = option(
        None, "Mean of each color channel, for normalizing images (default: the model's)"
    )
    image_std: PositiveAmounts | None = option(
        None, "Standard deviation of each color channel, for normalizing images (default: the model's)"
    )
    image_interpolation: Literal["bicubic", "bilinear", "random"] | None = option(
        None, "Interpolation filter for resizing images (default: the model's)"
    )
    image_resize_mode: Literal["shortest", "longest", "squash"] | None = option(
        None, "How evaluation fits images to the input size (default: the model's)"
    )
    use_naflex: bool = option(
        False,
        "NaFlex: keep each image's aspect ratio, as a sequence of patches. It converts a ViT or EVA image tower",
        fixed=True,
    )
    naflex_seq_lens: Annotated[tuple[PositiveCount, ...], ONE_OR_MORE] | None = option(
        None,
        "NaFlex sequence lengths, in patches. Each training step draws one, and evaluation uses the largest "
        "(default: 128 256 576 784 1024 for training with --use-naflex, otherwise the model's)",
        fixed=True,
    )
    naflex_patch_sizes: Annotated[tuple[PositiveCount, ...], ONE_OR_MORE] | None = option(
        None,
        "NaFlex patch sizes, in pixels. Each training step draws one, and evaluation uses the first "
        "(default: the model's)",
        fixed=True,
    )
    force_naflex_vision: bool = option(
        False, "Convert a ViT or EVA image tower to timm's NaFlexVit, but keep images of a fixed size"
    )
    force_naflex_patch_interp: bool = option(
        False, "Let a NaFlexVit take other patch sizes by resampling its weights. --naflex-patch-sizes implies this"
    )

    @field_validator("image_mean", "image_std")
    @classmethod
    def _three_channels(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if values is not None and len(values) not in (1, 3):
            raise ValueError("give one number or three")
        return values and values * (3 // len(values))


class FineTuningOptions(Options):
    """Freezing, LoRA and each tower's learning rate"""

    lock_image: bool = option(False, "Freeze the image tower")
    lock_image_unlocked_groups: Count = option(
        0,
        "With --lock-image, still train the image tower's last N layer groups. The projection is one group, and so "
        "is each block",
    )
    lock_image_freeze_bn_stats: bool = option(False, "With --lock-image, freeze the BatchNorm statistics too")
    lock_text: bool = option(False, "Freeze the text tower")
    lock_text_unlocked_layers: Count = option(
        0,
        "With --lock-text, still train the text tower's last N layer groups. The projection is one group, and so is "
        "each block",
    )
    lock_text_freeze_layer_norm: bool = option(True, "With --lock-text, freeze the layer norms too")
    unfreeze_blocks: int | None = option(
        None,
        "Train only the image tower's last N blocks, final norm and projection. 0 trains the projection alone, and "
        "-1 the whole tower",
        ge=-1,
    )
    lora_rank: PositiveCount | None = option(
        None,
        "Train LoRA adapters of this rank instead of the blocks' attention and MLP weights. Checkpoints hold the "
        "merged weights",
        fixed=True,
    )
    lora_alpha: PositiveAmount | None = option(
        None, "LoRA's alpha: the adapters are scaled by alpha / rank (default: the rank)", fixed=True
    )
    image_lr: Amount | None = option(None, "Peak learning rate of the image tower (default: --lr)")
    text_lr: Amount | None = option(None, "Peak learning rate of the text tower (default: --lr)")
    image_layer_decay: Decay | None = option(
        None,
        "Layer-wise learning rate decay in the image tower: each layer group gets this fraction of the next one's "
        "learning rate",
    )
    text_layer_decay: Decay | None = option(
        None,
        "Layer-wise learning rate decay in the text tower: each layer group gets this fraction of the next one's "
        "learning rate",
    )


# A model's tables of positions are resized to follow these.
SIZE_OPTIONS = ("force_image_size", "force_context_length", "keep_text_positions", "naflex_seq_lens")
