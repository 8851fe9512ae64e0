"""The options of the batch size, the schedule and the optimizer."""

from typing import Any

from pydantic import field_validator

from clipmill.options.base import Options, option, parameters
from clipmill.options.values import (
    Amount,
    Count,
    Parameters,
    PositiveAmount,
    PositiveCount,
    ProperShare,
    Share,
    Texts,
)
from clipmill.schedules import ScheduleName

TIMM = "timm/"  # before the name of one of its optimizers
DEFAULT_BATCH_SIZE = 64


class ScheduleOptions(Options):
    """Batch size, length of the run and learning rate schedule"""

    global_batch_size: PositiveCount | None = option(
        None,
        "Number of samples in one optimizer step, over all GPUs and gradient accumulation steps (default: "
        "--batch-size x ranks x --accum-freq when the run first starts)",
        fixed=True,
    )
    epochs: PositiveAmount = option(32, "Length of the run in epochs, which may be a fraction")
    max_steps: PositiveCount | None = option(None, "Length of the run in optimizer steps")
    total_samples: PositiveCount | None = option(None, "Length of the run in samples seen")
    phases: tuple[dict[str, Any], ...] = option(
        (),
        "The phases of the run, only in a YAML file: a list of sets of options, each with its own max_steps or "
        "total_samples",
    )
    warmup: Count = option(10000, "Number of steps of linear learning rate warmup")
    warmup_ratio: Share | None = option(
        None, "Length of the learning rate warmup as a fraction of the run (default: 0.05 for a pretrained model)"
    )
    rewarmup: Count = option(
        0, "Warm the learning rate up again over N steps when a run continues with another schedule"
    )
    lr_scheduler: ScheduleName = option("cosine", "Learning rate schedule after the warmup")
    skip_scheduler: bool = option(False, "Keep the learning rate constant, with no warmup")
    epochs_cooldown: Amount | None = option(
        None, "Length of the learning rate cooldown of --lr-scheduler const-cooldown, in epochs"
    )
    cooldown_steps: Count | None = option(
        None, "Length of the learning rate cooldown of --lr-scheduler const-cooldown, in steps"
    )
    lr_cooldown_end: Amount = option(0.0, "Learning rate at the end of the cooldown")
    lr_cooldown_power: PositiveAmount = option(
        1.0, "Exponent of the polynomial decay of the learning rate during the cooldown"
    )

    @field_validator("phases", mode="before")
    @classmethod
    def _list_of_mappings(cls, phases: object) -> object:
        if not isinstance(phases, list | tuple) or not all(isinstance(phase, dict) for phase in phases):
            raise ValueError("in the file for --config, list the phases as `- {max_steps: 100, ...}`")
        return phases


class OptimizerOptions(Options):
    """Optimizer"""

    opt: str = option("adamw", "The optimizer: adamw, nadamw, muon, or one of timm's, such as timm/lamb", fixed=True)
    opt_kwargs: Parameters = parameters("Further keyword arguments of the optimizer, such as trust_clip=True")
    opt_fallback_list: Texts = option(
        (), "Glob patterns of the parameters that timm's Muon updates with AdamW instead", fixed=True
    )
    momentum: Amount | None = option(None, "Momentum of one of timm's optimizers (default: 0.9)")
    fast: bool = option(
        False,
        "Use methods that reach the same accuracy in fewer steps but change the result. At present this means --opt "
        "muon",
    )
    lr: Amount = option(5e-4, "Peak learning rate. For a pretrained model, the default is lower")
    beta1: ProperShare = option(0.9, "AdamW's decay rate for the first moment")
    beta2: ProperShare | None = option(
        None, "AdamW's decay rate for the second moment (default: 0.98 if the model's name has 'vit', else 0.999)"
    )
    eps: PositiveAmount | None = option(
        None, "Epsilon in AdamW's denominator (default: 1e-6 if the model's name has 'vit', else 1e-8)"
    )
    wd: Amount = option(0.2, "Weight decay. As in open_clip, biases, norms and position embeddings get none")
    wd_exclude: Texts = option((), "Glob patterns of further parameters that get no weight decay")
    grad_clip_norm: PositiveAmount | None = option(
        None, "Gradient clipping: the maximum norm of the gradient (default: no clipping)"
    )

    @field_validator("opt")
    @classmethod
    def _with_its_library(cls, name: str) -> str:
        name = name.lower()
        return name if name in ("adamw", "nadamw", "muon") else TIMM + name.removeprefix(TIMM)
