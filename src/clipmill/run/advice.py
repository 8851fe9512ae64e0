"""The warnings and notes that follow from a run's plan, and so come in a dry run too."""

from functools import partial

from clipmill.checkpoint.contents import EMA_WEIGHTS, Checkpoint
from clipmill.config.course import Course
from clipmill.config.no_effect import Circumstances, DataKind, note_options_without_effect
from clipmill.config.phases import LENGTHS
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Json
from clipmill.data.training_data import TrainingData
from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.engine.library_optimizers import check_optimizer
from clipmill.engine.precision import compute_dtype, is_emulated
from clipmill.images.crop import enough_side
from clipmill.images.decode import is_large_jpeg
from clipmill.models.factory import is_siglip
from clipmill.options.base import changed_among, flag_of
from clipmill.options.data import Augmentation
from clipmill.options.execution import ExecutionOptions
from clipmill.options.import_paths import DATASET
from clipmill.recipes.recipe import Recipe
from clipmill.sources.autodetect import holds_shards
from clipmill.sources.spot_check import spot_check
from clipmill.sources.table_files import tables_at
from clipmill.terminal import log


def advise(
    config: TrainConfig,
    recipe: Recipe,
    architecture: Json,
    data: TrainingData,
    split: BatchSplit,
    evaluations: int,
    world: World,
) -> None:
    """Every rank calls this."""
    implied = ["siglip"] if is_siglip(architecture) or not config.siglip else []
    large_jpegs = partial(_may_have_large_jpegs, config, architecture, data)
    is_on_cuda, can_cache = world.device.type == "cuda", bool(data.remote_pools or data.in_lanes)
    run = Circumstances(_kind_of, evaluations, is_on_cuda, split.micro_batches, implied, large_jpegs, can_cache)
    world.on_main(partial(note_options_without_effect, config, recipe.options, run))
    for warning in recipe.warnings(config, architecture) if recipe.warnings else ():
        log.warning(warning)
    check_optimizer(config, is_sharded=config.fsdp)
    _mention_unused_augmentation(config.aug_cfg)
    _mention_precision(config, world)
    if config.fsdp and split.world_size == 1:
        log.info("note: in a single process, --fsdp changes only the format of the checkpoints.")


def mention_changed_ema(decay: float | None, checkpoint: Checkpoint) -> None:
    if decay and EMA_WEIGHTS not in checkpoint.contents:
        log.info(f"note: the EMA of the weights begins now, after step {checkpoint.step:,}.")
    elif not decay and EMA_WEIGHTS in checkpoint.contents:
        log.warning(
            f"{checkpoint.path} has an EMA of the weights, which later checkpoints will lack. Pass --ema-decay "
            f"{checkpoint.facts.config['ema_decay']} to keep it."
        )


def mention_unused_lengths(config: TrainConfig, course: Course) -> None:
    """`config` is the whole run's."""
    if config.phases and not (config.scale or config.continue_from):
        for name in changed_among(config, LENGTHS):
            log.info(f"note: {flag_of(name)} has no effect with `phases:`, where each has its own length.")
    if config.rewarmup and not any(phase.schedule.rewarmup_step for phase in course.phases):
        log.info("note: --rewarmup has no effect until the run continues with another schedule.")


def _kind_of(source: str) -> DataKind:
    if source.startswith(DATASET):
        return "imported datasets"
    if holds_shards(source):
        return "tar shards"
    return "tables" if tables_at(source) else "folders of images"


def _may_have_large_jpegs(config: TrainConfig, architecture: Json, data: TrainingData) -> bool:
    """Where the architecture does not state the size of the crops, any JPEG may be large."""
    if data.streams:  # a look would take a whole shard
        return True
    vision = architecture.get("vision_cfg") or architecture.get("vision_config") or {}
    size = config.force_image_size or vision.get("image_size") or 1
    side = enough_side([size] if isinstance(size, int) else size, config.aug_cfg)
    return any(is_large_jpeg(record.image, side) for record in spot_check(data.source, most=64))


def _mention_unused_augmentation(settings: Augmentation) -> None:
    if settings.use_timm:
        unused = ["color_jitter_prob", "gray_scale_prob"]
    else:
        unused = ["re_prob", "re_count"] + ([] if settings.color_jitter_prob else ["color_jitter"])
    if given := [key for key in unused if getattr(settings, key)]:
        state = "with" if settings.use_timm else "without"
        log.warning(f"--aug-cfg {', '.join(given)}: no effect {state} use_timm=True, as in open_clip.")


def _mention_precision(config: ExecutionOptions, world: World) -> None:
    dtype = compute_dtype(config.precision)
    if not config.precision.startswith(("amp", "fp32")):
        log.info(f"note: --precision {config.precision} computes in {dtype}, but the weights stay in float32.")
    if is_emulated(world.device, dtype):
        log.warning(
            f"This CPU has no instructions for {dtype}, so --precision {config.precision} is several times slower "
            "than float32, or worse. Pass --precision fp32."
        )
