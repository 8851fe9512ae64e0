"""Options that several recipes take."""

from clipmill.options.base import Options, option
from clipmill.options.values import ModelName, PositiveCount, TagOrFile


class TeacherOptions(Options):
    distill_model: ModelName | None = option(None, "A teacher to distil from, named as --model is")
    distill_pretrained: TagOrFile | None = option(None, "The teacher's open_clip tag or file of weights")


class TokenLossOptions(Options):
    caption_loss_chunk_size: PositiveCount | None = option(
        None, "Number of tokens whose logits are in memory at once (default: enough for 32 million logits)"
    )
