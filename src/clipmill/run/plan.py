"""Everything about a run that is known before a model is built."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from clipmill.checkpoint.contents import Checkpoint
from clipmill.config.course import Course, DataOrder, Phase, first_sample_of_data
from clipmill.config.naflex import NaFlexSchedule, batch_sizes_of, naflex_schedule
from clipmill.config.phases import in_phase, phase_configs
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Sampler
from clipmill.data.continued_sampler import continued_sampler
from clipmill.data.order_options import cache_indexed_shards
from clipmill.data.ramp import Ramp
from clipmill.data.training_data import TrainingData
from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.errors import InputError, did_you_mean, listing
from clipmill.models.from_open_clip import locate_weights
from clipmill.models.resize import Change
from clipmill.options.base import changed_among, refuse_changed
from clipmill.options.evaluation import EvaluationOptions
from clipmill.recipes.lookup import find_recipe
from clipmill.recipes.recipe import Evaluation, Recipe
from clipmill.run.advice import advise, mention_changed_ema, mention_unused_lengths
from clipmill.run.course import OpenPhase, architecture_of, augmentation_ramp, cadence_of, lay_out, open_phases
from clipmill.run.datacomp import info_pickle
from clipmill.run.folder import RunFolder
from clipmill.run.memory import Memory, fit_batch
from clipmill.run.parent import completed, find_outset, refuse_own_parent, with_sources_told_apart
from clipmill.run.resume import (
    Start,
    check_continuation,
    check_same_run,
    open_start,
    refuse_foreign_folder,
    with_model_changes,
)
from clipmill.run.run_data import survey_data
from clipmill.run.run_length import epoch_samples
from clipmill.run.takeover import check_takeover, with_their_batch, with_their_lengths
from clipmill.schedules import Cadence, Schedule
from clipmill.scores import AVERAGED, PREFIX
from clipmill.sources.shard_set import NeedsDownloadError, dry_run
from clipmill.terminal import log, without_repeats

# DataComp's best subsets are a tenth of their pools, and are seen about ten times.
_MOST_PASSES_AT_A_SCALE = 20
_EVALUATED = ("val_data", "zeroshot_data", "imagenet_val", "imagenet_v2")


@dataclass(frozen=True)
class RunPlan:
    """Of the phase that the launch is in. A run without `phases:` has only one."""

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
    run_config: TrainConfig  # the whole run's, as in `config.yaml`
    course: Course
    number: int  # of the phase, from 0
    takes_over: bool  # from the checkpoint of a parent or of the phase before, which may have had other sizes
    unopened: str = ""  # what a dry run says of evaluations that it could not open
    later: Sequence["RunPlan"] = ()  # the phases to come, as yet without their checkpoints

    @property
    def phase(self) -> Phase:
        return self.course.phases[self.number]

    @property
    def orders(self) -> list[DataOrder]:
        return self.course.orders[: self.phase.order_count]

    @property
    def first_step(self) -> int:
        return self.checkpoint.step if self.checkpoint else self.start.step or self.phase.first_step

    @property
    def is_branch(self) -> bool:
        return self.takes_over and self.checkpoint is not None and not self.resumes_own_checkpoint

    @property
    def change(self) -> Change | None:
        """With which the checkpoint is restored."""
        if not (self.takes_over and self.checkpoint):
            return None
        return Change(self.checkpoint.facts.model["preprocess_cfg"]["size"], self.config.keep_text_positions)

    def next_phase(self, checkpoint: Checkpoint | None) -> "RunPlan":
        return replace(self.later[0], checkpoint=checkpoint, later=self.later[1:])

    def sampler(self, world: World) -> Sampler:
        """Every rank calls this."""
        return continued_sampler(self.data, self.config, self.orders, self.phase.sample_offset, world)

    @property
    def resumes_own_checkpoint(self) -> bool:
        return self.checkpoint is not None and self.folder.holds(self.checkpoint.path)

    @property
    def total_samples(self) -> int:
        return self.course.total_samples

    @property
    def samples_in_this_order(self) -> int:
        """Up to the end of the phase."""
        return self.phase.samples_at(self.phase.last_step) - self.orders[-1].first_sample

    @property
    def passes(self) -> float:
        """Over this data, up to the end of the phase."""
        return (self.phase.samples_at(self.phase.last_step) - first_sample_of_data(self.orders)) / len(self.data.source)

    @property
    def source_passes(self) -> list[float]:
        samples = self.samples_in_this_order
        return [samples * share / size for share, size in zip(self.data.shares, self.data.sizes, strict=True)]

    def every_epochs(self, epochs: int) -> Cadence:
        period = epochs * epoch_samples(self.config, len(self.data.source), self.total_samples)
        return cadence_of(period, self.config, self.phase, self.course.orders)

    @property
    def ramp(self) -> Ramp | None:
        return augmentation_ramp(self.config, self.data, self.course, self.phase)

    @property
    def naflex(self) -> NaFlexSchedule | None:
        return naflex_schedule(self.config)

    def batch_size_at(self, step: int) -> int:
        """The global one, of a zero-based step. Under NaFlex, `split` is that of the longest sequence length."""
        return batch_sizes_of(self.config)(step)

    def micro_rows_at(self, step: int, rank: int) -> list[range]:
        return self.split.resized(self.batch_size_at(step)).micro_rows(rank)

    @property
    def side_files(self) -> dict[str, bytes]:
        """What else belongs in the run folder, by name."""
        return {"info.pkl": info_pickle(self.config, self.folder.path, self.total_samples)} if self.config.scale else {}

    @property
    def evaluation_cadences(self) -> list[Cadence]:
        """One for each task."""
        steps = self.config.eval_every_steps
        return [Cadence(steps, 1) if steps else self.every_epochs(task.epochs_between) for task in self.evaluations]


def plan_run(
    config: TrainConfig, recipe: Recipe, folder: RunFolder, world: World, world_size: int | None = None
) -> RunPlan:
    """For `world_size` ranks, by default the ones present. Writes nothing but indexes.

    The options are resolved, unless some are to come from the run that `--continue-from` names.
    """
    world_size = world_size or world.size
    start, checkpoint = open_start(config, folder, world)
    outset, checkpoint = find_outset(config, folder, checkpoint, world)
    if config.continue_from:
        config = completed(config, outset.parent)
        recipe = find_recipe(config)
    with without_repeats(log):
        first, *others = phase_configs(config, recipe.options)
        asked_epoch, resumed = first.train_num_samples, checkpoint if outset.is_resumed else None
        if start.theirs:
            reason = "cannot resume open_clip's run, whose schedule is another. Pass its checkpoint as --pretrained."
            refuse_changed(first, ("use_naflex", "naflex_seq_lens"), reason)
            outset = replace(outset, taken_over_at=start.step)
            others = [
                with_their_batch(each, start.theirs) if _same_rank_batch(each, first) else each for each in others
            ]
        first, kept = with_their_lengths(first, start.theirs, resumed, world_size)
        start = replace(start, kept=kept)
        opened = open_phases([first, *others], recipe, outset, world, world_size)
        if checkpoint and outset.before and outset.is_branch:
            start = Start(origin=checkpoint.facts.origin)
            at_its_sizes = with_model_changes(opened[0].config, checkpoint.facts.config)
            check_continuation(opened[0].config, architecture_of(at_its_sizes, recipe), checkpoint)
            before = with_sources_told_apart(outset.before, checkpoint, opened[0].data, recipe, world)
            outset = replace(outset, before=before)
        course = lay_out(config, opened, outset)
        if checkpoint and outset.is_resumed:
            own, architecture, _, data, _ = opened[0]
            check_same_run(own, data.describe(), architecture, course.phases[-1].last_step, checkpoint)
        if checkpoint:
            mention_changed_ema(opened[0].config.ema_decay, checkpoint)
        else:
            locate_weights(config.model, config.pretrained)
            _mention_similar_runs(folder)
        mention_unused_lengths(config, course)
        if start.theirs:
            if others and start.step >= course.phases[0].last_step:
                raise InputError(f"The first phase includes open_clip's {start.step:,} steps. Make it longer.")
            epoch = asked_epoch or len(opened[0].data.source)
            check_takeover(start.theirs, opened[0].config, course.phases[0].schedule, epoch)

        run = _Run(config, recipe, folder, course, world, world_size)
        plans = [_plan_phase(run, opened[0], outset.number, start, checkpoint, outset.is_branch)]
        for number, each in enumerate(opened[1:], start=outset.number + 1):
            plans.append(
                _plan_phase(run, each, number, Start(origin=start.origin, kept=start.kept), None, takes_over=True)
            )
    return replace(plans[0], later=tuple(plans[1:]))


def _same_rank_batch(one: TrainConfig, other: TrainConfig) -> bool:
    return (one.batch_size, one.accum_freq) == (other.batch_size, other.accum_freq)


class _Run(NamedTuple):
    config: TrainConfig
    recipe: Recipe
    folder: RunFolder
    course: Course
    world: World
    world_size: int


def _plan_phase(
    run: _Run, opened: OpenPhase, number: int, start: Start, checkpoint: Checkpoint | None, takes_over: bool
) -> RunPlan:
    (config, architecture, loss, data, held_out), recipe, world = opened, run.recipe, run.world
    phase, resumed = run.course.phases[number], None if takes_over else checkpoint
    data.start_at(config.seed, checkpoint.step if checkpoint else start.step or phase.first_step)
    with in_phase(config, number):
        split, memory = fit_batch(config, recipe, world, run.world_size, resumed.facts if resumed else None)
        try:
            evaluations, unopened = [*recipe.open_evaluations(config, world), *held_out], ""
            best, tasks = _best_metric(config, evaluations, recipe.best_metric), len(evaluations)
        except NeedsDownloadError as error:
            evaluations, unopened = held_out, f"checked only when training starts: {error}"
            best, tasks = None, len(held_out) + len(changed_among(config, _EVALUATED))
        advise(config, recipe, architecture, data, split, tasks, world)
        survey = world.on_main(lambda: survey_data(config, recipe, data, evaluations, resumed, phase.samples))
    plan = RunPlan(
        config,
        recipe,
        run.folder,
        data,
        split,
        memory,
        phase.schedule,
        loss,
        evaluations,
        checkpoint,
        start,
        best,
        survey,
        run.config if config.phases else config,
        run.course,
        number,
        takes_over,
        unopened,
    )
    cache_indexed_shards(config, data, plan.samples_in_this_order, run.world_size)
    _warn_of_poor_choices(plan)
    return plan


def plan_alone(config: TrainConfig, world_size: int) -> RunPlan:
    """On a machine without GPUs, this plans for a CPU, unless `--device-memory` speaks of another device."""
    has_gpu = config.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", 0) if has_gpu or (config.device_memory and config.device != "cpu") else "cpu"
    folder = RunFolder.of(config)
    refuse_own_parent(config, folder)
    refuse_foreign_folder(config, folder)
    with dry_run():
        return plan_run(config, find_recipe(config), folder, World(torch.device(device)), world_size)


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
    if schedule.warmup > schedule.length:
        whole = f"phase {plan.number + 1}" if schedule.last_step else "the run"
        highest = schedule(schedule.first_step + schedule.length - 1)
        log.warning(
            f"The warmup ({schedule.warmup:,} steps) is longer than {whole} ({schedule.length:,}), so the "
            f"learning rate reaches only {highest:.1e} of --lr {config.lr:g}. Lower --warmup."
        )
    if plan.ramp and not plan.ramp(schedule.total_steps - 1):
        log.warning(f"The run ends before --aug-ramp-start {config.aug_ramp_start:g}, so nothing is ever augmented.")
    if (largest := max(batch_sizes_of(config).sizes)) > samples:
        log.warning(f"A batch of {largest:,} repeats samples: the data has only {samples:,}.")
    for size, passes in zip(plan.data.sizes, plan.source_passes, strict=True):
        if config.scale and config.total_samples and passes > _MOST_PASSES_AT_A_SCALE:
            log.warning(f"The data is small for --scale {config.scale}: {size:,} samples are seen {passes:,.0f} times.")


def _mention_similar_runs(folder: RunFolder) -> None:
    """A changed option gives a new default name, which must not pass for a resumed run."""
    if derived := re.fullmatch(r"(.*-)[0-9a-f]{8}", folder.path.name):
        saved = folder.path.parent.glob(f"{glob.escape(derived[1])}{'?' * 8}/checkpoints")
        if others := sorted(path.parent.name for path in saved if path.parent != folder.path):
            log.info(f"note: these options start a new run. To continue another, pass its --name:{listing(others, 5)}")
