"""The options that every recipe shares, in groups. Flags, YAML keys and help all derive from these classes."""

import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from clipmill.errors import InputError
from clipmill.options.base import Defaults, NoEffect, Options, RawOptions, option, parameters
from clipmill.options.naflex import NaFlexOptions
from clipmill.options.per_source import DataOrder, with_sources_joined
from clipmill.options.values import (
    COMMA_SEPARATED,
    KEY_VALUE_PAIRS,
    ONE_OR_MORE,
    Amount,
    Count,
    Decay,
    EncoderName,
    FilePath,
    Joined,
    Location,
    ModelName,
    Parameters,
    PositiveAmount,
    PositiveAmounts,
    PositiveCount,
    ProperShare,
    Share,
    Sources,
    TagOrFile,
    Texts,
)
from clipmill.schedules import ScheduleName

PrecisionName = Literal["amp_bf16", "amp", "fp32", "amp_bfloat16", "bf16", "fp16", "pure_bf16", "pure_fp16"]
TIMM = "timm/"  # before the name of one of its optimizers
DEFAULT_BATCH_SIZE = 64
DEFAULT_TABLE_PROB = 0.5
DEFAULT_IMAGE_KEY = "jpg;png;jpeg;webp"
DEFAULT_MAX_IMAGE_PIXELS = 250_000_000
FEATURE_CACHE_OPTIONS = ("cache_features", "feature_cache", "feature_cache_gb")


class Augmentation(Options):
    """The keys of `--aug-cfg`."""

    scale: tuple[PositiveAmount, PositiveAmount] = (0.9, 1.0)
    ratio: tuple[PositiveAmount, PositiveAmount] = (3 / 4, 4 / 3)
    color_jitter: Amount | tuple[Amount, ...] | None = None
    color_jitter_prob: Share | None = None
    gray_scale_prob: Share | None = None
    re_prob: Share | None = None
    re_count: PositiveCount | None = None
    use_timm: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scale[0] > self.scale[1] or self.ratio[0] > self.ratio[1]:
            raise ValueError("scale and ratio are (lowest, highest)")
        jitter = self.color_jitter if isinstance(self.color_jitter, tuple) else ()
        if self.color_jitter_prob and not self.use_timm and (len(jitter) != 4 or jitter[3] > 0.5):
            raise ValueError("color_jitter_prob needs color_jitter=(brightness, contrast, saturation, hue up to 0.5)")
        return self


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


class DataOptions(Options):
    """Data"""

    train_data: Sources | None = option(
        None,
        "The training data: WebDataset tar shards, a table (CSV, Parquet or JSON) or a folder of images. Join "
        "several sources with ::",
    )
    train_data_args: Parameters = parameters(
        "Keyword arguments of a training dataset that is given as python:IMPORT_PATH"
    )
    train_data_upsampling_factors: Joined | None = option(
        None, "Sampling weight of each source of --train-data, such as 1::2.5"
    )
    train_num_samples: PositiveCount | None = option(None, "Number of samples in an epoch (default: all)")
    image_key: str = option(
        DEFAULT_IMAGE_KEY,
        "File extensions of a sample's image in a tar shard, separated by ; in order of preference",
        fixed=True,
    )
    text_key: str = option(
        "txt", "File extensions of a sample's caption, separated by ; in order of preference", fixed=True
    )
    json_text_key: str | None = option(
        None,
        "Read the caption from the first of these fields of a sample's .json file that has text, such as 'a;b'. The "
        "name txt stands for the .txt file",
        fixed=True,
    )
    json_text_key_probs: Annotated[tuple[Amount, ...], ONE_OR_MORE] | None = option(
        None, "Choose among the fields of --json-text-key at random, with these weights"
    )
    caption_per_line: bool = option(False, "Treat each line of a caption file as a separate caption")
    caption_table: Sources | None = option(
        None,
        "A table of new captions by uid, such as synthetic ones: a Parquet, CSV or JSONL file, or a folder of them",
    )
    caption_table_key: str | None = option(
        None, "Column of --caption-table that has the captions (default: detected by its name)"
    )
    caption_table_prob: Share = option(
        DEFAULT_TABLE_PROB,
        "Probability of using the caption from --caption-table when a sample also has its own",
        fixed=True,
    )
    subset: Sources | None = option(None, "Use only the samples whose uids are in this .npy file, repeats included")
    max_train_samples: PositiveCount | None = option(None, "Use only the first N training samples, for a trial run")
    val_fraction: ProperShare | None = option(
        None,
        "Hold out this fraction of the training data for validation. Every run holds out the same samples",
        fixed=True,
    )
    split_key: str | None = option(
        None,
        "Samples with the same value in this column stay on the same side of the --val-fraction split (default: the "
        "recipe's groups, or samples with the same image)",
    )
    blur_field: str | None = option(
        None, "While loading, blur the boxes, such as faces, that this field of a sample's .json file lists"
    )
    data_root: FilePath | None = option(
        None, "Folder that a table's image paths are relative to (default: the table's folder)"
    )
    csv_img_key: str | None = option(None, "Column of images in a table (default: detected by its name)")
    csv_caption_key: str | None = option(None, "Column of captions in a table (default: detected by its name)")
    csv_label_key: str | None = option(None, "Column of class names in a table (default: detected by its name)")
    csv_separator: str | None = option(None, "Character between the columns of a table (default: detected)")
    csv_encoding: str | None = option(None, "Text encoding of a table, such as cp1250 (default: detected)")
    caption_template: Texts = option(
        (),
        "Make captions from these templates, where {c} is the class name and a name such as {title} is a column of "
        "the table",
    )
    split: Texts = option((), "Use only these splits of a table or dataset folder, such as train")
    leaf_classes: bool = option(
        False, "In nested class folders, use the folder that directly holds an image as its class"
    )
    aug_cfg: Annotated[Augmentation, KEY_VALUE_PAIRS] = Field(
        default_factory=Augmentation,
        description="Data augmentation settings, as in open_clip: scale, ratio, color_jitter, color_jitter_prob, "
        "gray_scale_prob, re_prob, re_count and use_timm",
    )
    aug_ramp_start: Amount | None = option(
        None,
        "Use center crops and no augmentation before this epoch, which may be a fraction. Afterwards the crop's "
        "ranges, the color jitter and the probabilities grow linearly",
    )
    aug_ramp_epochs: Amount | None = option(
        None,
        "Number of epochs from --aug-ramp-start until --aug-cfg has its full strength (default: the rest of the run)",
    )
    views: PositiveCount | None = option(
        None,
        "Give each image this many fixed augmentations instead of a new one in every epoch, so that the features of "
        "frozen layers can be cached. It changes the result",
        fixed=True,
        le=1024,
    )
    scaled_decoding: bool = option(False, "Decode large JPEGs at a reduced size. It is faster, but changes the pixels")
    read_run: PositiveCount | None = option(
        None,
        "Number of consecutive samples that are read from a shard in one request (default: 1 on disk; in a bucket 32, "
        "or fewer if a batch would then hold under 128 such runs)",
        fixed=True,
    )
    stream: bool = option(
        False,
        "Stream whole shards, in the lane order, instead of reading single samples through an index (default: on for "
        "remote shards without an index)",
    )
    data_order: DataOrder | None = option(
        None, "How the data is shuffled: indexed shuffles all samples, and lanes streams whole shards, as --stream does"
    )
    lanes: PositiveCount | None = option(
        None,
        "Number of shard streams (lanes) that feed each batch when streaming. To resume on more GPUs later, start "
        "with 4 for each of them (default: 4 for each rank, or 16 in a single process)",
        fixed=True,
    )
    shuffle_block: PositiveCount | None = option(
        None,
        "Number of samples that each lane shuffles together when streaming, like a shuffle buffer (default: 8,192 or "
        "one shard, and fewer if the shard cache is small)",
        fixed=True,
    )
    seed: Count = option(0, "Random seed of the initial weights, the data order and the augmentation", fixed=True)

    @model_validator(mode="before")
    @classmethod
    def _join_listed_sources(cls, values: object) -> object:
        return with_sources_joined(values) if isinstance(values, dict) else values

    @field_validator("image_key", "text_key")
    @classmethod
    def _fill_in_empty_parts(cls, keys: str, info: ValidationInfo) -> str:
        usual = DataOptions.model_fields[str(info.field_name)].default
        return "::".join(part.strip() or usual for part in keys.split("::")) if "::" in keys else keys


class LoaderOptions(Options):
    """Data loading"""

    workers: Count = option(4, "Number of data loader worker processes for each rank")
    index_cache: FilePath | None = option(None, "Folder for the shards' indexes (default: beside the shards)")
    shard_cache: FilePath | None = option(
        None,
        "Folder for this node's copies of remote shards, best on a local SSD (default: in $XDG_CACHE_HOME or $TMPDIR)",
    )
    shard_cache_gb: PositiveAmount | None = option(None, "Maximum size of the shard cache, in GB (default: 50)")
    allow_damaged_shards: bool = option(
        False, "Use the readable samples instead of stopping when shards are missing or truncated"
    )
    max_damaged_fraction: Share = option(0.05, "Stop when more than this fraction of the samples is unusable")
    max_image_pixels: Count = option(
        DEFAULT_MAX_IMAGE_PIXELS, "Images with more pixels than this count as damaged. 0 means no limit"
    )


class RecipeOptions(Options):
    """Recipe"""

    scale: Location | None = option(
        None,
        "A preset of options: one of DataComp's scales (debug, small, medium, large, xlarge), laptop, or a YAML file",
    )
    recipe: str = ""  # `TrainConfig` gives this and `recipe_like` their choices
    recipe_args: Parameters = parameters("Keyword arguments of the function that makes an imported recipe")
    recipe_like: str | None = None
    siglip: bool | None = option(
        None,
        "Use SigLIP's sigmoid loss instead of CLIP's softmax loss (default: on for a transformers SigLIP model)",
        fixed=True,
    )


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


class CheckpointOptions(Options):
    """Run folder and checkpoints"""

    output_dir: FilePath = option(
        "logs", "Folder for runs, on disk or in a bucket. Logs and checkpoints go to <output-dir>/<name>"
    )
    name: str | None = option(
        None,
        "Name of the run. Running again with the same name resumes it (default: <scale>_scale, or derived from the "
        "options)",
    )
    description: str = option("", "A note that is kept with the run")
    remote_sync: FilePath | None = option(
        None, "Mirror the local run folder, with its checkpoints, to <remote-sync>/<name>, such as in an S3 bucket"
    )
    remote_sync_frequency: PositiveAmount = option(300, "Seconds between copies of the logs to a bucket")
    resume: Location = option(
        "latest",
        "What to resume from: latest for the run's newest checkpoint, the path of a checkpoint, or a file of weights "
        "to fine-tune from step 0",
    )
    continue_from: FilePath | None = option(
        None,
        "Start a new run from this run or checkpoint, with its weights, optimizer state, position in the data and "
        "options",
    )
    save_every_steps: Count = option(0, "Save a checkpoint every N steps. 0 turns this off")
    save_every_minutes: Amount = option(
        15, "Save a checkpoint when this many minutes have passed since the last one. 0 turns this off"
    )
    save_frequency: Count = option(0, "Save a checkpoint every N epochs. 0 turns this off")
    num_checkpoints: PositiveCount | None = option(
        None, "Divide the run into N epochs, and save a checkpoint after each"
    )
    keep_checkpoints: Count | None = option(
        None,
        "Keep only the newest N checkpoints. 0 keeps all (default: the newest 3, and all that were saved at the end "
        "of an epoch)",
    )
    delete_previous_checkpoint: bool = option(False, "The same as --keep-checkpoints 2")
    export: Literal["native", "open_clip", "transformers", "sentence-transformers", "onnx", "none"] = option(
        "none",
        "Export the model in this format to <run>/export at the end of the run. native is the library that the model "
        "came from",
    )

    @field_validator("name")
    @classmethod
    def _stays_inside(cls, name: str | None) -> str | None:
        if name is not None and (name.startswith("/") or ".." in name.split("/") or not name.strip()):
            raise ValueError("give a folder name; --output-dir says where it goes")
        return name


class LoggerOptions(Options):
    """Logging"""

    log_every_n_steps: PositiveCount = option(100, "Log the metrics every N steps")
    debug: bool = option(False, "Also log the libraries' versions, every option and every trained parameter")
    log_local: bool = option(
        False, "Let the first rank of every other node write its log to out-<rank>.log in the run folder"
    )
    histogram_every_steps: Count = option(
        0,
        "Log histograms of the weights, and of the gradients before clipping, every N steps. 0 turns this off",
    )
    report_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], COMMA_SEPARATED] = option(
        ("tensorboard",), "Loggers to use: tensorboard, wandb, both with a comma, or none"
    )
    report_to_wandb: bool = option(False, "Add wandb to --report-to")
    report_to_tb: bool = option(False, "Add tensorboard to --report-to")
    wandb_project_name: str = option("open-clip", "Name of the Weights & Biases project")
    wandb_notes: str = option("", "Notes for the Weights & Biases run")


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


class ReadOptions(LoaderOptions, DataOptions):
    """All that opening a source needs."""


class TaskOptions(EvaluationOptions, ReadOptions):
    """All that opening an evaluation task needs."""


# A model's tables of positions are resized to follow these.
SIZE_OPTIONS = ("force_image_size", "force_context_length", "keep_text_positions", "naflex_seq_lens")
# These make one run a different experiment from another.
DEFINING_GROUPS = (
    *(ModelOptions, DataOptions, RecipeOptions, ScheduleOptions),
    *(NaFlexOptions, OptimizerOptions, FineTuningOptions),
)
OTHER_GROUPS = (ExecutionOptions, LoaderOptions, CheckpointOptions, LoggerOptions, EvaluationOptions, LaunchOptions)


class CommonOptions(
    LaunchOptions,
    LoggerOptions,
    CheckpointOptions,
    ExecutionOptions,
    FineTuningOptions,
    OptimizerOptions,
    NaFlexOptions,
    ScheduleOptions,
    RecipeOptions,
    TaskOptions,
    ModelOptions,
):
    """All of the groups. A built-in recipe's options class adds its own to these, and may override the methods."""

    # Options of a recipe that other recipes note and ignore. They refuse the rest.
    tolerated: ClassVar[Sequence[str]] = ()
    # Common options that the recipe puts to a use of its own, so that they are never noted as having no effect.
    also_reads: ClassVar[Sequence[str]] = ()

    # Flags of the method's original trainer, which `translated` turns into options.
    foreign_flags: ClassVar[Sequence[str]] = ()

    @classmethod
    def translated(cls, layer: RawOptions) -> RawOptions:
        return layer

    @classmethod
    def without_effect(cls, config: Self) -> Iterator[NoEffect]:
        """Common options that the recipe ignores. A run notes those that were given."""
        return iter(())

    @classmethod
    def own_options(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in CommonOptions.model_fields]

    @classmethod
    def superseded(cls, layer: RawOptions, below: RawOptions) -> set[str]:
        """The options of the layers `below` that this one replaces, though it does not name them."""
        return set()

    @classmethod
    def model_changes(cls, config: Self) -> Defaults:
        """Two encoders stand in for `--model`, which then only names them."""
        if not config.vision_model and not config.text_model:
            return {}
        if not config.vision_model or not config.text_model:
            raise InputError("--vision-model and --text-model go together. Give both.")
        if "model" in config.model_fields_set and "+" not in config.model and not config.scale:
            raise InputError("Give --model, or --vision-model with --text-model, but not both.")
        return {
            "model": "+".join(os.path.basename(name.rstrip("/")) for name in (config.vision_model, config.text_model))
        }


# These say where a sample's own captions are.
CAPTION_OPTIONS = ("text_key", "json_text_key", "csv_caption_key", "csv_label_key", "caption_template")
CAPTION_TABLE_OPTIONS = ("caption_table", "caption_table_key", "caption_table_prob")
# What any command needs to read the data as training does.
READING_OPTIONS = (
    *("image_key", "text_key", "json_text_key", "data_root", "caption_template", "max_image_pixels"),
    *("split", "leaf_classes"),
    *(name for name in DataOptions.model_fields if name.startswith("csv_")),
)
