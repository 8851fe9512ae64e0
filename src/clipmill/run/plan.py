"""Everything about a run that is known before a model is built. `--dry-run` prints this."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from clipmill.checkpoint.contents import Checkpoint
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Json
from clipmill.data.order_options import cache_indexed_shards, with_chosen_order, with_stored_order
from clipmill.data.ramp import Ramp
from clipmill.data.training_data import TrainingData
from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.engine.optimizers import describe_optimizer
from clipmill.errors import InputError, did_you_mean, listing
from clipmill.models.factory import is_siglip, read_architecture
from clipmill.models.from_open_clip import locate_weights
from clipmill.options.base import changed_among, resolved
from clipmill.options.common import DEFAULT_BATCH_SIZE, CommonOptions, EvaluationOptions
from clipmill.recipes.lookup import find_recipe
from clipmill.recipes.recipe import Evaluation, Recipe
from clipmill.report.scores import AVERAGED, PREFIX
from clipmill.run.advice import advise, mention_changed_ema
from clipmill.run.datacomp import info_pickle
from clipmill.run.folder import RunFolder
from clipmill.run.memory import Memory, fit_batch
from clipmill.run.memory_estimate import GIB
from clipmill.run.resume import Start, adopt_stored_options, check_same_run, open_start, refuse_foreign_folder
from clipmill.run.run_data import open_split_data, survey_data
from clipmill.run.run_length import epoch_samples, schedule_of, total_steps
from clipmill.run.takeover import check_takeover, with_their_lengths
from clipmill.schedules import Cadence, Schedule
from clipmill.sources.shard_set import NeedsDownloadError, dry_run
from clipmill.terminal import log

# DataComp's best subsets are a tenth of their pools, and are seen about ten times.
_MOST_PASSES_AT_A_SCALE = 20
_EVALUATED = ("val_data", "zeroshot_data", "imagenet_val", "imagenet_v2")


@dataclass(frozen=True)
class RunPlan:
    config: TrainConfig  # with nothing left open
    recipe: Recipe
    folder: RunFolder
    data: TrainingData
    split: BatchSplit
    memory: Memory
    schedule: Schedule
    loss: str
    evaluations: Sequence[Evaluation]
    checkpoint: Checkpoint | None
    start: Start
    best_metric: str | None  # without its prefix
    survey: dict[str, str]  # the recipe's lines about the data
    unopened: str = ""  # what a dry run says of evaluations that it could not open

    @property
    def first_step(self) -> int:
        return self.checkpoint.step if self.checkpoint else self.start.step

    @property
    def resumes_own_checkpoint(self) -> bool:
        return self.checkpoint is not None and self.folder.holds(self.checkpoint.path)

    @property
    def total_samples(self) -> int:
        return self.schedule.total_steps * self.split.global_size

    @property
    def passes(self) -> float:
        return self.total_samples / len(self.data.source)

    @property
    def source_passes(self) -> list[float]:
        return [
            self.total_samples * share / size for share, size in zip(self.data.shares, self.data.sizes, strict=True)
        ]

    def every_epochs(self, epochs: int) -> Cadence:
        return Cadence(
            epochs * epoch_samples(self.config, len(self.data.source), self.total_samples), self.split.global_size
        )

    @property
    def saving_cadence(self) -> Cadence:
        return self.every_epochs(self.config.save_frequency or bool(self.config.num_checkpoints))

    @property
    def ramp(self) -> Ramp | None:
        return augmentation_ramp(self.config, self.data)

    @property
    def side_files(self) -> dict[str, bytes]:
        """What else belongs in the run folder, by name."""
        return {"info.pkl": info_pickle(self.config, self.folder.path, self.total_samples)} if self.config.scale else {}

    @property
    def evaluation_cadences(self) -> list[Cadence]:
        """One for each task."""
        steps, batch_size = self.config.eval_every_steps, self.split.global_size
        return [
            Cadence(steps * batch_size, batch_size) if steps else self.every_epochs(task.epochs_between)
            for task in self.evaluations
        ]

    def as_json(self) -> Json:
        config = self.config
        return {
            "model": config.model,
            "loss": self.loss,
            **config.model_dump(
                include={"lr", "beta1", "beta2", "eps", "wd", "precision", "read_run", "grad_clip_norm"}
                | {"data_order", "lanes", "shuffle_block"}
            ),
            "lr_scheduler": self.schedule.name,
            "warmup": self.schedule.warmup,
            "global_batch_size": self.split.global_size,
            "rank_batch_sizes": self.split.rank_sizes,
            "micro_batches": self.split.micro_batches,
            "micro_batch_size": self.split.largest_micro_batch,
            "grad_checkpointing": self.split.recompute,
            "recomputed_share": self.split.recomputed_share if self.split.recompute else 0,
            "kept_graphs": self.split.kept_graphs,
            "estimated_memory_gib": self.memory.estimated / GIB,
            "device_memory_gib": self.memory.present / GIB,
            "total_steps": self.schedule.total_steps,
            "completed_steps": self.first_step,
            "samples": len(self.data.source),
            "shards": self.data.shard_count,
            "passes": self.passes,
            "source_shares": self.data.shares,
            "source_passes": self.source_passes,
            "run_folder": str(self.folder.path),
        }

    def summary(self) -> dict[str, str]:
        config, split, schedule, source = self.config, self.split, self.schedule, self.data.source
        sizes = " or ".join(map(str, sorted(set(split.rank_sizes))))
        names = (config.train_data or "").split("::", len(self.data.sizes) - 1)
        sources = zip(self.data.sizes, self.data.shares, self.source_passes, names, strict=True)
        source_lines = {
            f"source {number}": f"{size:,} samples, {share:.1%} of the run, {passes:.3g} pass(es): {name}"
            for number, (size, share, passes, name) in enumerate(sources, start=1)
        }
        reading = self.data.describe_order(config)
        shards = f" in {self.data.shard_count:,} shard(s)" if self.data.shard_count else ""
        optimizer, settings = describe_optimizer(config)
        resumed = (
            f"; {self.first_step:,} done in {saved.path}" if (saved := self.checkpoint or self.start.theirs) else ""
        )
        is_blended = config.alpha not in (None, 1)
        return {
            "run folder": str(self.folder.path),
            "model": config.model,
            "data": f"{len(source):,} samples{shards}, read {reading}",
            **(source_lines if len(source_lines) > 1 else {}),
            **self.survey,
            "batch": f"{split.global_size:,} over {split.world_size} rank(s): {sizes} each, "
            f"in {split.micro_batches} micro-batch(es) of up to {split.largest_micro_batch}",
            "memory": self.memory.describe() + split.describe_memory_use(),
            "steps": f"{schedule.total_steps:,}, which is {self.passes:.3g} pass(es){resumed}",
            "loss": self.loss,
            "optimizer": f"{optimizer}, lr {config.lr:g} ({schedule.name}, warm-up {schedule.warmup:,}), {settings}",
            **({"augmentation": self.ramp.describe()} if self.ramp else {}),
            "evaluation": self.unopened or "; ".join(task.describe() for task in self.evaluations) or "none",
            **({"blend": f"evaluation and export take {config.alpha:g} of the training"} if is_blended else {}),
            **({"best.pt": f"by {self.best_metric}"} if self.best_metric else {}),
            **({"average": f"of the weights, with decay {config.ema_decay:g}"} if config.ema_decay else {}),
        }


def plan_run(
    config: TrainConfig, recipe: Recipe, folder: RunFolder, world: World, world_size: int | None = None
) -> RunPlan:
    """For `world_size` ranks, by default the ones present. Writes nothing but indexes."""
    world_size = world_size or world.size
    if recipe.own_model:
        architecture = recipe.own_model.read_architecture(config)
    else:
        architecture = read_architecture(config, siglip=bool(config.siglip), cache_dir=config.cache_dir)
    config = config.model_copy(update={"siglip": is_siglip(architecture) if config.siglip is None else config.siglip})
    loss = recipe.choose_loss(config, architecture)
    start, checkpoint = open_start(config, folder, world)
    asked_epoch = config.train_num_samples
    config, kept = with_their_lengths(config, start.theirs, checkpoint, world_size)
    start = replace(start, kept=kept)
    if checkpoint:
        config = with_stored_order(config, checkpoint.facts.config)
    data, held_out = open_split_data(config, recipe, world)
    data.start_at(config.seed, checkpoint.step if checkpoint else start.step)

    if config.global_batch_size is None:
        config = config.model_copy(update={"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
    if checkpoint:
        config = adopt_stored_options(config, checkpoint)
    global_size = config.global_batch_size or (config.batch_size or 0) * world_size * config.accum_freq
    read_run = config.read_run or data.usual_read_run(global_size)
    config = config.model_copy(update={"global_batch_size": global_size, "read_run": read_run})
    config = with_chosen_order(config, data, world_size)

    split, memory = fit_batch(config, recipe, world, world_size, checkpoint.facts if checkpoint else None)
    schedule = schedule_of(config, global_size, len(data.source))
    if checkpoint:
        check_same_run(config, data.describe(), architecture, schedule.total_steps, checkpoint)
        mention_changed_ema(config.ema_decay, checkpoint)
    else:
        locate_weights(config.model, config.pretrained)
        _mention_similar_runs(folder)
    try:
        evaluations, unopened = [*recipe.open_evaluations(config, world), *held_out], ""
        best, tasks = _best_metric(config, evaluations, recipe.best_metric), len(evaluations)
    except NeedsDownloadError as error:
        evaluations, unopened = held_out, f"checked only when training starts: {error}"
        best, tasks = None, len(held_out) + len(changed_among(config, _EVALUATED))
    advise(config, recipe, architecture, data, split, tasks, world)
    if start.theirs:
        check_takeover(start.theirs, config, schedule, asked_epoch or len(data.source))
    seen = schedule.total_steps * global_size
    survey = world.on_main(lambda: survey_data(config, recipe, data, evaluations, checkpoint, seen))
    plan = RunPlan(
        config,
        recipe,
        folder,
        data,
        split,
        memory,
        schedule,
        loss,
        evaluations,
        checkpoint,
        start,
        best,
        survey,
        unopened,
    )
    cache_indexed_shards(config, data, plan.total_samples, world_size)
    _warn_of_poor_choices(plan)
    return plan


def plan_alone(config: TrainConfig, world_size: int) -> RunPlan:
    """On a machine without GPUs, this plans for a CPU, unless `--device-memory` speaks of another device."""
    has_gpu = config.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", 0) if has_gpu or (config.device_memory and config.device != "cpu") else "cpu"
    folder = RunFolder.of(config)
    refuse_foreign_folder(config, folder)
    with dry_run():
        return plan_run(config, find_recipe(config), folder, World(torch.device(device)), world_size)


def augmentation_ramp(config: CommonOptions, data: TrainingData) -> Ramp | None:
    if config.aug_ramp_start is None and config.aug_ramp_epochs is None:
        return None
    batch_size = resolved(config.global_batch_size)
    total = total_steps(config, batch_size, len(data.source)) * batch_size
    epoch = epoch_samples(config, len(data.source), total)
    first = (config.aug_ramp_start or 0) * epoch
    last = total if config.aug_ramp_epochs is None else first + config.aug_ramp_epochs * epoch
    return Ramp(first, last, batch_size)


def format_summary(lines: dict[str, str]) -> list[str]:
    width = max(map(len, lines))
    return [f"{name:<{width}}  {text}" for name, text in lines.items()]


def _best_metric(config: EvaluationOptions, evaluations: Sequence[Evaluation], default: str | None) -> str | None:
    plain = [name for task in evaluations for name in task.metric_names]
    averaged = [AVERAGED + name for name in plain]
    names = plain + averaged if config.ema_decay else plain
    if not config.best_metric:
        return default if default in names else None
    name = config.best_metric.removeprefix(PREFIX)
    if name in names:
        return name
    if not names:
        raise InputError(f"--best-metric {name} needs an evaluation. Pass --val-data or --zeroshot-data.")
    hint = " It needs --ema-decay." if name in averaged else did_you_mean(name, names)
    raise InputError(f"--best-metric {name} is not a metric of this run.{hint} These are:{listing(names, len(names))}")


def _warn_of_poor_choices(plan: RunPlan) -> None:
    config, schedule, samples = plan.config, plan.schedule, len(plan.data.source)
    if schedule.warmup > schedule.total_steps:
        log.warning(
            f"The warm-up ({schedule.warmup:,} steps) is longer than the run ({schedule.total_steps:,}), so the rate "
            f"reaches only {schedule(schedule.total_steps - 1):.1e} of --lr {config.lr:g}. Lower --warmup."
        )
    if plan.ramp and not plan.ramp(schedule.total_steps - 1):
        log.warning(f"The run ends before --aug-ramp-start {config.aug_ramp_start:g}, so nothing is ever augmented.")
    if plan.split.global_size > samples:
        log.warning(f"A batch of {plan.split.global_size:,} repeats samples: the data has only {samples:,}.")
    for size, passes in zip(plan.data.sizes, plan.source_passes, strict=True):
        if config.scale and config.total_samples and passes > _MOST_PASSES_AT_A_SCALE:
            log.warning(f"The data is small for --scale {config.scale}: {size:,} samples are seen {passes:,.0f} times.")


def _mention_similar_runs(folder: RunFolder) -> None:
    """A changed option gives a new default name, which must not pass for a resumed run."""
    if derived := re.fullmatch(r"(.*-)[0-9a-f]{8}", folder.path.name):
        saved = folder.path.parent.glob(f"{glob.escape(derived[1])}{'?' * 8}/checkpoints")
        if others := sorted(path.parent.name for path in saved if path.parent != folder.path):
            log.info(f"note: these options start a new run. To continue another, pass its --name:{listing(others, 5)}")
