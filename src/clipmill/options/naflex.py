"""The options that say how NaFlex training draws each step's sequence length, patch size and batch size."""

from typing import Annotated, Literal

from clipmill.options.base import Options, option
from clipmill.options.values import ONE_OR_MORE, Amount, PositiveCount

Weights = Annotated[tuple[Amount, ...], ONE_OR_MORE]


class NaFlexOptions(Options):
    """NaFlex batches (see --use-naflex)"""

    naflex_seq_len_probs: Weights | None = option(
        None, "Sampling weight of each of --naflex-seq-lens, by step and not by sample (default: equal)", fixed=True
    )
    naflex_patch_size_probs: Weights | None = option(
        None, "Sampling weight of each of --naflex-patch-sizes (default: equal)", fixed=True
    )
    naflex_max_tokens_per_batch: PositiveCount | None = option(
        None, "Image tokens in one forward pass of one GPU. It sets --batch-size, at the longest sequence length"
    )
    naflex_batch_divisor: PositiveCount = option(
        8, "Round the global batch size of each shorter sequence length down to a multiple of this", fixed=True
    )
    naflex_num_train_image_tokens: PositiveCount | None = option(
        None, "Number of image tokens in an epoch, on average, in place of --train-num-samples"
    )
    naflex_loss_scale: Literal["none", "linear", "sqrt"] = option(
        "none", "Multiply each step's gradient by its batch size over the mean batch size, or by the square root"
    )
