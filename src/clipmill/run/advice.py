"""The warnings and notes that follow from a run's plan, and so come in a dry run too."""

from functools import partial

from clipmill.checkpoint.contents import EMA_WEIGHTS, Checkpoint
from clipmill.config.no_effect import Circumstances, DataKind, note_options_without_effect
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Json
from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.engine.precision import compute_dtype, is_emulated
from clipmill.models.factory import is_siglip
from clipmill.options.common import Augmentation, ExecutionOptions
from clipmill.options.import_paths import DATASET
from clipmill.recipes.recipe import Recipe
from clipmill.sources.autodetect import holds_shards
from clipmill.sources.table_files import tables_at
from clipmill.terminal import log


def advise(
    config: TrainConfig, recipe: Recipe, architecture: Json, split: BatchSplit, evaluations: int, world: World
) -> None:
    """Every rank calls this."""
    implied = ["siglip"] if is_siglip(architecture) or not config.siglip else []
    run = Circumstances(_kind_of, evaluations, world.device.type == "cuda", split.micro_batches, implied)
    world.on_main(partial(note_options_without_effect, config, recipe.options, run))
    for warning in recipe.warnings(config, architecture) if recipe.warnings else ():
        log.warning(warning)
    _mention_unused_augmentation(config.aug_cfg)
    _mention_precision(config, world)
    if config.fsdp and split.world_size == 1:
        log.info("note: in a single process, --fsdp changes only the form of the checkpoints.")


def mention_changed_ema(decay: float | None, checkpoint: Checkpoint) -> None:
    if decay and EMA_WEIGHTS not in checkpoint.contents:
        log.info(f"note: the average of the weights begins now, after step {checkpoint.step:,}.")
    elif not decay and EMA_WEIGHTS in checkpoint.contents:
        log.warning(
            f"{checkpoint.path} has an average of the weights, which later checkpoints will lack. "
            f"Pass --ema-decay {checkpoint.facts.config['ema_decay']} to keep it."
        )


def _kind_of(source: str) -> DataKind:
    if source.startswith(DATASET):
        return "imported data sets"
    if holds_shards(source):
        return "tar shards"
    return "tables" if tables_at(source) else "folders of images"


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
