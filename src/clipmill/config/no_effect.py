"""Noting the options that were given, and that have no effect on this run.

The rules say which options a run does not use. Of those, the given ones are found by their values: a run's own
`config.yaml` lists every option, and a preset sets many, so an option's presence says nothing.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from clipmill.config.defaults import with_job_defaults
from clipmill.config.naflex import training_seq_lens
from clipmill.config.resolve import with_absolute_paths
from clipmill.config.scales import with_scale
from clipmill.config.train_config import RECIPE_OPTIONS, TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import NoEffect, Options, changed_among, flag_of
from clipmill.options.common import CommonOptions
from clipmill.options.data import DataOptions
from clipmill.options.derived import recipe_family, upsampling_factors
from clipmill.options.import_paths import is_import_path
from clipmill.options.model import FEATURE_CACHE_OPTIONS
from clipmill.options.optimization import TIMM
from clipmill.storage.urls import is_url
from clipmill.terminal import log, muted

DataKind = Literal["tar shards", "tables", "folders of images", "imported datasets"]
_ZERO_SHOT = ("zeroshot_data", "imagenet_val", "imagenet_v2")
_OF_TABLES = ("data_root", *(name for name in DataOptions.model_fields if name.startswith("csv_")))
# The kinds of data to which some options apply.
_READ_BY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_OF_TABLES, ("tables",)),
    **dict.fromkeys(("image_key", "text_key"), ("tar shards", "folders of images")),
    **dict.fromkeys(("stream", "allow_damaged_shards"), ("tar shards",)),
    **dict.fromkeys(("caption_template", "split"), ("tables", "folders of images")),
    "leaf_classes": ("folders of images", "tar shards"),
}
_NOT_FOR_ZERO_SHOT = ("caption_template", "csv_caption_key", "text_key", "stream", "split")


@dataclass(frozen=True)
class Circumstances:
    """What the options alone do not tell of a run."""

    kind_of: Callable[[str], DataKind]  # of a source, by its name
    evaluations: int
    is_on_cuda: bool
    micro_batches: int
    implied: Collection[str]  # options whose values follow from the model
    may_have_large_jpegs: Callable[[], bool]  # this reads samples
    can_cache_shards: bool


def note_options_without_effect(config: TrainConfig, own: type[Options] | None, run: Circumstances) -> None:
    """For resolved options. `own` is the recipe's class of options."""
    family, imported = RECIPE_OPTIONS[recipe_family(config)], None if own in RECIPE_OPTIONS.values() else own
    rules = [*_of_other_recipes(family), *_of_training(config), *_of_running(config, run)]
    if not is_import_path(config.recipe):  # code from outside may read data and evaluate as it likes
        rules = [*family.without_effect(config), *rules, *_of_evaluation(config, run), *_of_data(config, run)]
    spared = {*family.also_reads, *run.implied, *(imported.model_fields if imported else ())}
    reasons = {name: rule.reason for rule in reversed(rules) for name in rule.names if name not in spared}
    for name in _given_among(config, reasons, imported):
        log.info(f"note: {flag_of(name)} has no effect {reasons[name]}.")


def _given_among(config: TrainConfig, names: Collection[str], imported: type[Options] | None) -> list[str]:
    """Those whose values are not what the defaults, the preset and the recipe would have made them."""
    if not (changed := changed_among(config, sorted(names))):
        return []
    rest = TrainConfig.model_validate(config.model_dump(include=config.model_fields_set.difference(names)))
    with suppress(InputError), muted(log):  # the rest may need what was taken away
        rest = with_absolute_paths(with_job_defaults(with_scale(rest), imported))
    return [name for name in changed if getattr(config, name) != getattr(rest, name)]


def _of_other_recipes(family: type[CommonOptions]) -> Iterator[NoEffect]:
    for recipe, group in RECIPE_OPTIONS.items():
        if group is not family:
            yield NoEffect(group.tolerated, f"here: it belongs to --recipe {recipe}")


def _of_training(config: CommonOptions) -> Iterator[NoEffect]:
    cooldown = ("epochs_cooldown", "cooldown_steps", "lr_cooldown_end", "lr_cooldown_power")
    if config.skip_scheduler:
        yield NoEffect(("warmup", "warmup_ratio", "lr_scheduler", *cooldown), "with --skip-scheduler")
    if config.lr_scheduler != "const-cooldown":
        yield NoEffect(cooldown, "without --lr-scheduler const-cooldown")
    if config.warmup_ratio is not None:
        yield NoEffect(["warmup"], "with --warmup-ratio")
    if config.opt != "muon":
        yield NoEffect(["fast"], f"with --opt {config.opt}")
    if not config.opt.startswith(TIMM):
        yield NoEffect(("momentum", "opt_fallback_list"), f"with --opt {config.opt}")
    if not config.force_context_length:
        yield NoEffect(["keep_text_positions"], "without --force-context-length")
    if len(set(training_seq_lens(config))) == 1:
        yield NoEffect(
            ("naflex_seq_len_probs", "naflex_batch_divisor", "naflex_loss_scale"), "with one sequence length"
        )
    if training_seq_lens(config):
        yield NoEffect(["image_resize_mode"], "with NaFlex, which keeps the whole image")
    if not config.lock_text:
        yield NoEffect(["lock_text_freeze_layer_norm"], "without --lock-text")
    if config.lock_image and not (config.lock_image_unlocked_groups or config.vision_model):
        yield NoEffect(("image_lr", "image_layer_decay"), "while the whole image tower is locked")
    trains_some_text = config.lock_text_unlocked_layers or config.vision_model or not config.lock_text_freeze_layer_norm
    if config.lock_text and not trains_some_text:
        yield NoEffect(("text_lr", "text_layer_decay"), "while the whole text tower is locked")
    if len(set(upsampling_factors(config) or ())) == 1:
        yield NoEffect(["train_data_upsampling_factors"], "unless it weights several sources differently")


def _of_running(config: CommonOptions, run: Circumstances) -> Iterator[NoEffect]:
    if "lanes" not in (config.data_order or ""):
        yield NoEffect(("lanes", "shuffle_block"), "unless shards are read in the lane order")
    if not config.torchcompile:
        yield NoEffect(("torchcompile_backend", "torchcompile_mode"), "without --torchcompile")
    if not (config.lock_text or config.views):
        yield NoEffect(FEATURE_CACHE_OPTIONS, "without --lock-text or --views")
    if config.cache_features is False:
        yield NoEffect(("feature_cache", "feature_cache_gb"), "with --no-cache-features")
    if not run.is_on_cuda:
        yield NoEffect(("use_bn_sync", "deterministic", "fsdp_offload_cpu"), "on the CPU")
    if run.micro_batches > 1 or config.fsdp:
        yield NoEffect(["ddp_static_graph"], "with gradient accumulation or --fsdp")
    if not config.fsdp:
        yield NoEffect(("fsdp_no_reshard_after_forward", "fsdp_offload_cpu"), "without --fsdp")
    if is_url(config.output_dir):
        yield NoEffect(["log_local"], "with an --output-dir in a bucket")
    if run.micro_batches == 1:
        yield NoEffect(["kept_graphs"], "with a single micro-batch")
    if "wandb" not in config.report_to:
        yield NoEffect(("wandb_project_name", "wandb_notes"), "without --report-to wandb")
    if not config.report_to:
        yield NoEffect(["histogram_every_steps"], "with --report-to none")
    if not config.remote_sync and not is_url(config.output_dir):
        yield NoEffect(["remote_sync_frequency"], "without --remote-sync, or an --output-dir in a bucket")
    if config.keep_checkpoints != 2:
        yield NoEffect(["delete_previous_checkpoint"], "with --keep-checkpoints")


def _of_evaluation(config: CommonOptions, run: Circumstances) -> Iterator[NoEffect]:
    zero_shot = len(changed_among(config, _ZERO_SHOT))
    if not run.evaluations:
        yield NoEffect(("eval_every_steps", "val_split"), "without an evaluation: pass --val-data or --zeroshot-data")
    if not run.evaluations and config.export == "none":
        yield NoEffect(["alpha"], "without an evaluation or --export")
    if not zero_shot:
        yield NoEffect(("template", "zeroshot_frequency"), "without --zeroshot-data")
    if run.evaluations <= zero_shot:
        yield NoEffect(("val_num_samples", "val_frequency"), "without --val-data")
    if config.eval_every_steps:
        yield NoEffect(("zeroshot_frequency", "val_frequency"), "with --eval-every-steps")


def _of_data(config: CommonOptions, run: Circumstances) -> Iterator[NoEffect]:
    """Telling a source's kind may take a listing, so that is done only for options that are set."""
    if config.scaled_decoding and not run.may_have_large_jpegs():
        yield NoEffect(["scaled_decoding"], "on the images that were tried: none is a JPEG large enough to reduce")
    if not run.can_cache_shards:
        yield NoEffect(("shard_cache", "shard_cache_gb"), "unless training shards are in lanes, or remote and indexed")
    if not (names := changed_among(config, _READ_BY)):
        return

    def kinds_in(*options: str) -> set[DataKind]:
        return {run.kind_of(part) for each in options for part in (getattr(config, each) or "").split("::") if part}

    of_pairs, of_classes = kinds_in("train_data", "val_data"), kinds_in(*_ZERO_SHOT)
    for name in names:
        present = of_pairs if name in _NOT_FOR_ZERO_SHOT else of_pairs | of_classes
        if present.isdisjoint(_READ_BY[name]):
            yield NoEffect([name], f"on {' or '.join(sorted(present))}: it is for {' and '.join(_READ_BY[name])}")
