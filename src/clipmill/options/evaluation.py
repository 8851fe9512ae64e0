"""The options of evaluation."""

from clipmill.options.base import Options, option, parameters
from clipmill.options.data import ReadOptions
from clipmill.options.values import (
    Count,
    FilePath,
    Parameters,
    PositiveCount,
    ProperShare,
    Share,
    Sources,
    Texts,
)


class EvaluationOptions(Options):
    """Evaluation (at step 0, at regular intervals and at the end)"""

    zeroshot_data: Sources | None = option(
        None,
        "Data for zero-shot classification: class folders, a table with labels, or CLIP_benchmark's layout. Join "
        "several with ::",
    )
    template: Texts = option((), "Prompt templates for zero-shot classification, with {c} for the class name")
    imagenet_val: FilePath | None = option(None, "ImageNet's validation set, scored with open_clip's prompts")
    imagenet_v2: FilePath | None = option(None, "The ImageNetV2 test set, scored with open_clip's prompts")
    val_data: Sources | None = option(None, "Validation data, in any form that --train-data takes")
    val_data_args: Parameters = parameters(
        "Keyword arguments of a validation dataset that is given as python:IMPORT_PATH"
    )
    val_split: Texts = option((), "Evaluate on these splits of a table or dataset folder, such as val")
    val_num_samples: PositiveCount | None = option(None, "Use only this many validation samples (default: all)")
    zeroshot_frequency: Count = option(2, "Run the zero-shot evaluations every N epochs")
    val_frequency: Count = option(1, "Evaluate on --val-data every N epochs")
    eval_every_steps: PositiveCount | None = option(None, "Run all evaluations every N steps, instead of by epochs")
    best_metric: str | None = option(
        None,
        "Keep the checkpoint with the best value of this metric, such as zeroshot_top1, as checkpoints/best.pt. "
        "Lower is better for names with `loss` in them",
    )
    ema_decay: ProperShare | None = option(
        None,
        "Also keep and evaluate an exponential moving average (EMA) of the weights, with this decay, such as 0.999",
    )
    alpha: Share | None = option(
        None, "Evaluate and export a WiSE-FT interpolation between the starting weights (0) and the trained weights (1)"
    )


class TaskOptions(EvaluationOptions, ReadOptions):
    """All that opening an evaluation task needs."""
