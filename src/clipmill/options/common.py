"""The options that every recipe shares, in groups. Flags, YAML keys and help all derive from these classes."""

import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from clipmill.errors import InputError
from clipmill.options.base import Defaults, NoEffect, Options, RawOptions, option, parameters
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

    model: ModelName = option("RN50", "An open_clip name, local-dir:DIR, hf-hub:REPO, or hf:NAME for transformers")
    vision_model: EncoderName | None = option(None, "An image encoder of transformers or timm, in place of --model")
    text_model: EncoderName | None = option(None, "A transformers text encoder to join with --vision-model")
    tokenizer: EncoderName | None = option(None, "Another tokenizer: a name, or for a decoder `words` or file.py:NAME")
    projection_dim: PositiveCount | None = option(None, "Embedding width of two joined encoders (default: 512)")
    pretrained: TagOrFile | None = option(None, "An open_clip tag or a file of weights to start from")
    pretrained_image: bool = option(False, "Start a timm image tower from its ImageNet weights")
    force_image_size: Annotated[tuple[PositiveCount, ...], ONE_OR_MORE] | None = option(
        None, "Input size in pixels: one number, or height and width", min_length=1, max_length=2
    )
    force_context_length: PositiveCount | None = option(None, "Maximum number of tokens in a caption")
    keep_text_positions: PositiveCount | None = option(
        None, "At a new context length, keep the first N text positions and stretch the rest. Long-CLIP keeps 20"
    )
    force_quick_gelu: bool = option(False, "Use the QuickGELU activation, which OpenAI's weights need")
    force_patch_dropout: ProperShare | None = option(None, "Fraction of image patches to drop in training")
    force_custom_text: bool = option(False, "Build the text tower as a module of its own")
    image_mean: Annotated[tuple[float, ...], ONE_OR_MORE] | None = option(None, "Mean of each input channel")
    image_std: PositiveAmounts | None = option(None, "Standard deviation of each input channel")
    image_interpolation: Literal["bicubic", "bilinear", "random"] | None = option(None, "Filter for resizing images")
    image_resize_mode: Literal["shortest", "longest", "squash"] | None = option(None, "How evaluation resizes images")

    @field_validator("image_mean", "image_std")
    @classmethod
    def _three_channels(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if values is not None and len(values) not in (1, 3):
            raise ValueError("give one number or three")
        return values and values * (3 // len(values))


class DataOptions(Options):
    """Data"""

    train_data: Sources | None = option(None, "Tar shards, a table or a folder of images. Join several with ::")
    train_data_args: Parameters = parameters("Arguments of a data set that is given as python:IMPORT_PATH")
    train_data_upsampling_factors: Joined | None = option(None, "Sampling weight of each source, such as 1::2.5")
    train_num_samples: PositiveCount | None = option(None, "Number of samples in an epoch (default: all)")
    image_key: str = option(DEFAULT_IMAGE_KEY, "Extensions of the image member, in order of preference", fixed=True)
    text_key: str = option("txt", "Extensions of the caption member, in order of preference", fixed=True)
    json_text_key: str | None = option(None, "Caption fields (a;b) of the .json; txt is the .txt member", fixed=True)
    json_text_key_probs: Annotated[tuple[Amount, ...], ONE_OR_MORE] | None = option(
        None, "Draw among the fields of --json-text-key with these weights"
    )
    caption_per_line: bool = option(False, "Treat each line of a text member as a caption of its own")
    caption_table: Sources | None = option(None, "New captions by uid: a Parquet, CSV or JSONL file, or a folder")
    caption_table_key: str | None = option(None, "Column of captions in that table (default: found by its name)")
    caption_table_prob: Share = option(
        DEFAULT_TABLE_PROB, "Probability of a new caption, for a sample that has both", fixed=True
    )
    subset: Sources | None = option(None, "Use only the samples whose uids are in this .npy file, repeats included")
    max_train_samples: PositiveCount | None = option(None, "Use only the first N samples, for a trial run")
    val_fraction: ProperShare | None = option(
        None, "Hold out this fraction of the training data for validation, the same in every run", fixed=True
    )
    split_key: str | None = option(
        None, "Column whose groups --val-fraction keeps on one side (default: the recipe's groups, or pictures)"
    )
    blur_field: str | None = option(None, "Blur the boxes in this field of the .json member while loading")
    data_root: FilePath | None = option(None, "Folder where a table's image paths start (default: the table's)")
    csv_img_key: str | None = option(None, "Column of images in a table (default: found by its usual names)")
    csv_caption_key: str | None = option(None, "Column of captions in a table (default: found by its usual names)")
    csv_label_key: str | None = option(None, "Column of class names in a table (default: found by its usual names)")
    csv_separator: str | None = option(None, "Character between the columns of a table (default: detected)")
    csv_encoding: str | None = option(None, "Text encoding of a table, such as cp1250 (default: detected)")
    caption_template: Texts = option((), "Make captions from the class name, {c}, or a table's columns: {title}")
    split: Texts = option((), "Use only these splits of a table or a data set's folder, such as train")
    leaf_classes: bool = option(False, "In nested class folders, take each image's own folder for its class")
    aug_cfg: Annotated[Augmentation, KEY_VALUE_PAIRS] = Field(
        default_factory=Augmentation, description="Data augmentation settings, as in open_clip"
    )
    aug_ramp_start: Amount | None = option(None, "Augment nothing before this epoch, and gradually more after it")
    aug_ramp_epochs: Amount | None = option(None, "Epochs until --aug-cfg has its full strength (default: the rest)")
    views: PositiveCount | None = option(
        None, "Give each picture K fixed augmentations, so that frozen features can be cached", fixed=True, le=1024
    )
    scaled_decoding: bool = option(False, "Decode large JPEGs at a reduced size. It is faster, but changes the pixels")
    read_run: PositiveCount | None = option(
        None, "Number of neighbouring samples that are read together (default: 1, up to 32 in a bucket)", fixed=True
    )
    stream: bool = option(False, "Read shards whole, in the lane order (default: for remote shards without an index)")
    data_order: DataOrder | None = option(None, "Order of the data: indexed is a global shuffle, lanes is --stream")
    lanes: PositiveCount | None = option(None, "Lanes of the lane order (default: 4 for each rank)", fixed=True)
    shuffle_block: PositiveCount | None = option(
        None, "Samples that each lane shuffles together (default: 8,192 or a shard, less in a small cache)", fixed=True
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

    workers: Count = option(4, "Number of data loader processes for each rank")
    index_cache: FilePath | None = option(None, "Folder for the shards' indexes (default: beside the shards)")
    shard_cache: FilePath | None = option(None, "Folder for this node's copies of remote shards (default: in $TMPDIR)")
    shard_cache_gb: PositiveAmount | None = option(None, "Largest size of that cache, in GB (default: 50)")
    allow_damaged_shards: bool = option(False, "Use what is left of missing or truncated shards")
    max_damaged_fraction: Share = option(0.05, "Stop when more than this fraction of the samples is unusable")
    max_image_pixels: Count = option(DEFAULT_MAX_IMAGE_PIXELS, "Larger images count as damaged. 0 means no limit")


class RecipeOptions(Options):
    """Recipe"""

    scale: Location | None = option(None, "A preset: debug, small, medium, large, xlarge, laptop, or a YAML file")
    recipe: str = ""  # `TrainConfig` gives this and `recipe_like` their choices
    recipe_args: Parameters = parameters("Arguments of the function that makes an imported recipe")
    recipe_like: str | None = None
    siglip: bool | None = option(None, "Use the sigmoid loss (default: on for a transformers SigLIP)", fixed=True)


class ScheduleOptions(Options):
    """Batch size, length of the run and learning rate schedule"""

    global_batch_size: PositiveCount | None = option(None, "Samples in one step, on any number of GPUs", fixed=True)
    epochs: PositiveAmount = option(32, "Length of the run in passes over the data")
    max_steps: PositiveCount | None = option(None, "Length of the run in optimizer steps")
    total_samples: PositiveCount | None = option(None, "Length of the run in samples seen")
    phases: tuple[dict[str, Any], ...] = option(
        (), "In a YAML file: a list of sets of options, each with its own max_steps or total_samples"
    )
    warmup: Count = option(10000, "Number of steps of linear learning rate warmup")
    warmup_ratio: Share | None = option(None, "Warmup as a fraction of the run (default: 0.05 for a pretrained model)")
    rewarmup: Count = option(0, "Warm up anew over N steps when a run goes on with another schedule")
    lr_scheduler: ScheduleName = option("cosine", "Learning rate schedule after the warmup")
    skip_scheduler: bool = option(False, "Keep the learning rate constant, with no warmup")
    epochs_cooldown: Amount | None = option(None, "Length of the cooldown of const-cooldown, in epochs")
    cooldown_steps: Count | None = option(None, "Length of the cooldown of const-cooldown, in steps")
    lr_cooldown_end: Amount = option(0.0, "Learning rate at the end of the cooldown")
    lr_cooldown_power: PositiveAmount = option(1.0, "Exponent of the cooldown's polynomial decay")

    @field_validator("phases", mode="before")
    @classmethod
    def _list_of_mappings(cls, phases: object) -> object:
        if not isinstance(phases, list | tuple) or not all(isinstance(phase, dict) for phase in phases):
            raise ValueError("in the file for --config, list the phases as `- {max_steps: 100, ...}`")
        return phases


class OptimizerOptions(Options):
    """Optimizer"""

    opt: str = option("adamw", "The optimizer: adamw, nadamw, muon, or one of timm's, such as timm/lamb", fixed=True)
    opt_kwargs: Parameters = parameters("Further arguments of the optimizer, such as trust_clip=True")
    opt_fallback_list: Texts = option((), "Glob patterns of parameters that timm's Muon leaves to AdamW", fixed=True)
    momentum: Amount | None = option(None, "Momentum of one of timm's optimizers (default: 0.9)")
    fast: bool = option(False, "Reach an accuracy sooner, by means that change the result: --opt muon")
    lr: Amount = option(5e-4, "Peak learning rate. For a pretrained model the default is lower")
    beta1: ProperShare = option(0.9, "AdamW's decay rate for the first moment")
    beta2: ProperShare | None = option(
        None, "AdamW's decay rate for the second moment (default: 0.98 if the model's name has 'vit', else 0.999)"
    )
    eps: PositiveAmount | None = option(
        None, "Epsilon in AdamW's denominator (default: 1e-6 if the model's name has 'vit', else 1e-8)"
    )
    wd: Amount = option(0.2, "Strength of the weight decay")
    wd_exclude: Texts = option((), "Glob patterns of further parameters that get no weight decay")
    grad_clip_norm: PositiveAmount | None = option(None, "Clip the gradient to this norm")

    @field_validator("opt")
    @classmethod
    def _with_its_library(cls, name: str) -> str:
        name = name.lower()
        return name if name in ("adamw", "nadamw", "muon") else TIMM + name.removeprefix(TIMM)


class FineTuningOptions(Options):
    """Freezing, LoRA and each tower's learning rate"""

    lock_image: bool = option(False, "Freeze the image tower")
    lock_image_unlocked_groups: Count = option(0, "With --lock-image, train the last N groups: projection, then blocks")
    lock_image_freeze_bn_stats: bool = option(False, "With --lock-image, freeze the BatchNorm statistics too")
    lock_text: bool = option(False, "Freeze the text tower")
    lock_text_unlocked_layers: Count = option(0, "With --lock-text, train the last N groups: projection, then blocks")
    lock_text_freeze_layer_norm: bool = option(True, "With --lock-text, freeze the layer norms too")
    unfreeze_blocks: int | None = option(
        None, "Train only the image tower's last N blocks, final norm and projection. -1 trains all of it", ge=-1
    )
    lora_rank: PositiveCount | None = option(None, "Train LoRA adapters of this rank, not the blocks", fixed=True)
    lora_alpha: PositiveAmount | None = option(None, "Scale LoRA by alpha / rank (default: the rank)", fixed=True)
    image_lr: Amount | None = option(None, "Peak learning rate of the image tower (default: --lr)")
    text_lr: Amount | None = option(None, "Peak learning rate of the text tower (default: --lr)")
    image_layer_decay: Decay | None = option(None, "Layer-wise learning rate decay in the image tower")
    text_layer_decay: Decay | None = option(None, "Layer-wise learning rate decay in the text tower")


class ExecutionOptions(Options):
    """Devices, memory and speed (these may change when a run resumes)"""

    batch_size: PositiveCount | None = option(
        None, "Batch size of one forward pass (default: 64). With --global-batch-size only a cap (default: what fits)"
    )
    accum_freq: PositiveCount = option(1, "Gradient accumulation steps. With --global-batch-size, the least number")
    device: str = option("auto", "Device to run on: auto, cpu, cuda or cuda:N")
    precision: PrecisionName = option("amp_bf16", "Mixed precision: amp_bf16 is bfloat16, and amp is float16")
    grad_checkpointing: bool | None = option(None, "Recompute activations to save memory (default: where needed)")
    kept_graphs: PositiveCount | None = option(
        None, "Micro-batches that keep their activations, and so need no second forward pass (default: as many as fit)"
    )
    device_memory: PositiveAmount | None = option(None, "Memory of each rank in GiB (default: its device's)")
    fsdp: bool = option(False, "Shard the weights, gradients and optimizer state across the ranks")
    fsdp_no_reshard_after_forward: bool = option(
        False, "Under --fsdp, keep the gathered weights for the backward pass: less traffic, more memory"
    )
    fsdp_offload_cpu: bool = option(False, "Under --fsdp, keep the shards in host memory, and update them there")
    fast_towers: bool = option(True, "Skip work in the towers that cannot change the result")
    cache_features: bool | None = option(
        None, "Keep the outputs of frozen towers and blocks on disk for later epochs (default: where it pays)"
    )
    feature_cache: FilePath | None = option(None, "Folder for this node's cached features (default: in $TMPDIR)")
    feature_cache_gb: PositiveAmount | None = option(None, "Largest size of the feature cache, in GB (default: 50)")
    torchcompile: bool = option(False, "Compile the towers with torch.compile")
    torchcompile_backend: str = option("inductor", "Backend of torch.compile")
    torchcompile_mode: Literal["default", "max-autotune-no-cudagraphs"] | None = option(None, "Mode of torch.compile")
    deterministic: bool = option(False, "On CUDA, turn TF32 and autotuning off to get the same bits in every run")
    use_bn_sync: bool | None = option(None, "Synchronize BatchNorm across CUDA ranks (default: the recipe's choice)")
    ddp_static_graph: bool = option(False, "Use DDP's static graph. It has no effect with gradient accumulation")
    dist_backend: Literal["nccl", "gloo"] | None = option(None, "Backend of torch.distributed (default: by device)")
    no_set_device_rank: bool = option(False, "Use GPU 0 in every process, for launchers that show each only its own")
    cache_dir: FilePath | None = option(None, "Folder for downloaded models and tokenizers")
    max_skipped_steps: PositiveCount = option(10, "Stop after this many non-finite steps in a row")
    rank_timeout: PositiveAmount = option(1200, "Seconds to wait for a rank that is missing or makes no progress")


class CheckpointOptions(Options):
    """Run folder and checkpoints"""

    output_dir: FilePath = option("logs", "The run folder is <output-dir>/<name>, on disk or in a bucket")
    name: str | None = option(None, "Name of the run (default: <scale>_scale, or derived from the options)")
    description: str = option("", "A note that is kept with the run")
    remote_sync: FilePath | None = option(None, "Mirror a local run folder to <remote-sync>/<name>")
    remote_sync_frequency: PositiveAmount = option(300, "Seconds between copies of the logs to a bucket")
    resume: Location = option("latest", "Where to start: latest, a checkpoint, or bare weights to fine-tune")
    continue_from: FilePath | None = option(
        None, "Start a new run with the state, the data position and the options of this run or checkpoint"
    )
    save_every_steps: Count = option(0, "Save a checkpoint at multiples of this step")
    save_every_minutes: Amount = option(15, "Save a checkpoint when this long has passed. 0 means never")
    save_frequency: Count = option(0, "Save a checkpoint every N epochs")
    num_checkpoints: PositiveCount | None = option(None, "Divide the run into N epochs, and save after each")
    keep_checkpoints: Count | None = option(
        None, "Keep only the newest N checkpoints. 0 keeps all (default: 3, and those saved by epochs)"
    )
    delete_previous_checkpoint: bool = option(False, "The same as --keep-checkpoints 2")
    export: Literal["native", "open_clip", "transformers", "sentence-transformers", "none"] = option(
        "none", "Export the model to <run>/export at the end. native is the model's own library"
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
    log_local: bool = option(False, "Let the first rank of each further node write out-<rank>.log in the run folder")
    histogram_every_steps: Count = option(0, "Log histograms of the weights and gradients every N steps")
    report_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], COMMA_SEPARATED] = option(
        ("tensorboard",), "Loggers to use: tensorboard, wandb, both with a comma, or none"
    )
    report_to_wandb: bool = option(False, "Add wandb to --report-to")
    report_to_tb: bool = option(False, "Add tensorboard to --report-to")
    wandb_project_name: str = option("open-clip", "Name of the wandb project")
    wandb_notes: str = option("", "Notes for the wandb run")


class EvaluationOptions(Options):
    """Evaluation (at step 0, at regular intervals and at the end)"""

    zeroshot_data: Sources | None = option(
        None, "Class folders, a table with labels, or CLIP_benchmark's layout. Join several with ::"
    )
    template: Texts = option((), "Prompts for zero-shot classification, with {c} for the class name")
    imagenet_val: FilePath | None = option(None, "ImageNet's validation set, scored with open_clip's prompts")
    imagenet_v2: FilePath | None = option(None, "The ImageNetV2 test set, scored with open_clip's prompts")
    val_data: Sources | None = option(None, "Validation data, in any form that --train-data takes")
    val_data_args: Parameters = parameters("Arguments of validation data that is given as python:IMPORT_PATH")
    val_split: Texts = option((), "Evaluate on these splits of a table or a data set's folder, such as val")
    val_num_samples: PositiveCount | None = option(None, "Use only this many validation samples (default: all)")
    zeroshot_frequency: Count = option(2, "Run the zero-shot evaluations every N epochs")
    val_frequency: Count = option(1, "Evaluate on --val-data every N epochs")
    eval_every_steps: PositiveCount | None = option(None, "Run all evaluations every N steps, not by epochs")
    best_metric: str | None = option(None, "Keep the checkpoint that is best by this metric, such as zeroshot_top1")
    ema_decay: ProperShare | None = option(None, "Also keep and evaluate an EMA of the weights, with this decay")
    alpha: Share | None = option(None, "Evaluate and export a WiSE-FT blend with this share of the trained weights")


class LaunchOptions(Options):
    """This launch only"""

    stop_after_step: Count | None = option(None, "Save and stop at this step, without changing the schedule")
    max_train_minutes: PositiveAmount | None = option(None, "Save and stop after this many minutes")
    profile: bool = option(False, "Write a PyTorch profiler trace of three steps to <run>/profile.json.gz")


class ReadOptions(LoaderOptions, DataOptions):
    """All that opening a source needs."""


class TaskOptions(EvaluationOptions, ReadOptions):
    """All that opening an evaluation task needs."""


# A model's tables of positions are resized to follow these.
SIZE_OPTIONS = ("force_image_size", "force_context_length", "keep_text_positions")
# These make one run a different experiment from another.
DEFINING_GROUPS = (ModelOptions, DataOptions, RecipeOptions, ScheduleOptions, OptimizerOptions, FineTuningOptions)
OTHER_GROUPS = (ExecutionOptions, LoaderOptions, CheckpointOptions, LoggerOptions, EvaluationOptions, LaunchOptions)


class CommonOptions(
    LaunchOptions,
    LoggerOptions,
    CheckpointOptions,
    ExecutionOptions,
    FineTuningOptions,
    OptimizerOptions,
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
