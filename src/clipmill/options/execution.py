"""The options that say how a launch computes, and when it stops."""

from typing import Literal

from clipmill.options.base import Options, option
from clipmill.options.values import (
    Count,
    FilePath,
    PositiveAmount,
    PositiveCount,
)

PrecisionName = Literal["amp_bf16", "amp", "fp32", "amp_bfloat16", "bf16", "fp16", "pure_bf16", "pure_fp16"]


class ExecutionOptions(Options):
    """Devices, memory and speed (these may change when a run resumes)"""

    batch_size: PositiveCount | None = option(
        None,
        "Batch size of one forward pass on each rank (default: 64). When training with --global-batch-size, it is "
        "only an upper limit, and the default is what fits in memory",
    )
    accum_freq: PositiveCount = option(
        1, "Number of gradient accumulation steps. With --global-batch-size, it is the minimum number"
    )
    device: str = option("auto", "Device to run on: auto, cpu, cuda or cuda:N")
    precision: PrecisionName = option(
        "amp_bf16",
        "Precision of the forward pass: amp_bf16 is bfloat16 mixed precision, amp is float16 mixed precision, and "
        "fp32 is float32. The weights always stay in float32",
    )
    grad_checkpointing: bool | None = option(
        None,
        "Gradient checkpointing: recompute activations in the backward pass to save memory (default: on where memory "
        "needs it)",
    )
    kept_graphs: PositiveCount | None = option(
        None,
        "With gradient accumulation, the number of micro-batches that keep their activations, and so need no second "
        "forward pass (default: as many as fit in memory)",
    )
    device_memory: PositiveAmount | None = option(
        None,
        "Memory that each rank may use in GiB, from which the micro-batch size is chosen (default: that of its device)",
    )
    fsdp: bool = option(
        False,
        "Shard the weights, gradients and optimizer state across the ranks with FSDP2. In a single process it changes "
        "only the form of the checkpoints",
    )
    fsdp_no_reshard_after_forward: bool = option(
        False,
        "With --fsdp, keep the gathered weights until the backward pass. This needs less communication and more memory",
    )
    fsdp_offload_cpu: bool = option(
        False, "With --fsdp, keep the sharded weights and optimizer state in CPU memory, and update them there"
    )
    fast_towers: bool = option(
        True, "Skip work in the image and text towers that cannot change the result, such as computing on padding"
    )
    cache_features: bool | None = option(
        None, "Cache the outputs of frozen towers and blocks on disk for later epochs (default: on where it saves time)"
    )
    feature_cache: FilePath | None = option(
        None, "Folder for this node's cached features, on a local disk (default: in $XDG_CACHE_HOME or $TMPDIR)"
    )
    feature_cache_gb: PositiveAmount | None = option(
        None,
        "Maximum size of the feature cache, in GB. It never takes more than half of the disk's free space (default: "
        "50)",
    )
    torchcompile: bool = option(False, "Compile the towers with torch.compile")
    torchcompile_backend: str = option("inductor", "Backend of torch.compile")
    torchcompile_mode: Literal["default", "max-autotune-no-cudagraphs"] | None = option(None, "Mode of torch.compile")
    deterministic: bool = option(
        False, "On CUDA, turn off TF32 and cuDNN autotuning, so that every run gives bit-identical results"
    )
    use_bn_sync: bool | None = option(None, "Synchronize BatchNorm across CUDA ranks (default: the recipe's choice)")
    ddp_static_graph: bool = option(False, "Use DDP's static graph. It has no effect with gradient accumulation")
    dist_backend: Literal["nccl", "gloo"] | None = option(
        None, "Backend of torch.distributed (default: nccl on CUDA, and gloo on the CPU)"
    )
    no_set_device_rank: bool = option(
        False, "Use GPU 0 in every process, for launchers that make only one GPU visible to each process"
    )
    cache_dir: FilePath | None = option(None, "Folder for downloaded models and tokenizers")
    max_skipped_steps: PositiveCount = option(
        10,
        "Stop after this many steps in a row whose loss or gradient is NaN or infinite. Such steps are always skipped",
    )
    rank_timeout: PositiveAmount = option(
        1200,
        "Seconds without progress in a step, an evaluation or a save, or to wait for a missing rank, before the job "
        "ends with an error. A loader worker that makes no progress for a quarter of this time is replaced",
    )


class LaunchOptions(Options):
    """Stopping early and profiling (these are not stored with the run)"""

    stop_after_step: Count | None = option(
        None, "Save a checkpoint and stop after this step, without changing the schedule. The run can be resumed"
    )
    max_train_minutes: PositiveAmount | None = option(
        None, "Save a checkpoint and stop after this many minutes. The same command resumes the run"
    )
    profile: bool = option(
        False, "Write a PyTorch profiler trace of the fourth to sixth steps to <run>/profile.json.gz"
    )
