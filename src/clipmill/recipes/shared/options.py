"""Options that several recipes take."""

from clipmill.options.base import Options, option
from clipmill.options.values import ModelName, PositiveCount, TagOrFile


class TeacherOptions(Options):
    distill_model: ModelName | None = option(
        None,
        "A teacher model for knowledge distillation, given in the same way as --model. It runs once in each step, "
        "and is not saved in checkpoints",
    )
    distill_pretrained: TagOrFile | None = option(
        None, "Pretrained weights of --distill-model: an open_clip tag or a file"
    )


class TokenLossOptions(Options):
    caption_loss_chunk_size: PositiveCount | None = option(
        None, "Number of tokens whose logits are in memory at once (default: enough for 32 million logits)"
    )
