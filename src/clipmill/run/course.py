"""Laying out a run's phases: their options, steps, learning rate schedules and orders of the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from clipmill.checkpoint.contents import Checkpoint
from clipmill.config.course import Course, DataOrder, Lanes, Parent, Phase, first_sample_of_data
from clipmill.config.naflex import batch_sizes_of
from clipmill.config.phases import LENGTHS, MODEL_CHANGES, asks_for_no_warmup, has_own_schedule, in_phase
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Json
from clipmill.data.order_options import with_chosen_order, with_earlier_order, with_stored_order
from clipmill.data.ramp import Ramp
from clipmill.data.training_data import TrainingData
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.models.factory import is_siglip, read_architecture
from clipmill.options.base import RawOptions, resolved
from clipmill.options.common import CommonOptions
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.recipes.recipe import Evaluation, Recipe
from clipmill.run.naflex import refuse_lanes, refuse_naflex_options, with_seq_lens
from clipmill.run.run_data import open_split_data
from clipmill.run.run_length import epoch_samples, samples_asked, schedule_of, schedule_over
from clipmill.schedules import BatchSizes, Cadence, Schedule
from clipmill.terminal import log

_NOTABLE_JUMP = 1.25


@dataclass(frozen=True)
class Outset:
    """What a launch goes on from."""

    before: Course | None = None  # the checkpoint's
    step: int = 0
    parent: Parent | None = None
    is_branch: bool = False  # the checkpoint is the parent's
    taken_over_at: int = 0  # the step of open_clip's checkpoint

    @property
    def is_resumed(self) -> bool:
        return self.before is not None and not self.is_branch

    @property
    def stored_phases(self) -> list[Phase]:
        """Those that the checkpoint knows of this run."""
        is_same_run = self.is_resumed or (self.parent and self.parent.shares_phases)
        return self.before.phases if self.before and is_same_run else []

    @property
    def number(self) -> int:
        """Of the launch's first phase."""
        return resolved(self.before).number_at(self.step) if self.stored_phases else 0

    @property
    def last_phase(self) -> Phase | None:
        return self.before.phase_at(self.step) if self.before else None


class OpenPhase(NamedTuple):
    config: TrainConfig  # with nothing left open
    architecture: Json
    loss: str
    data: TrainingData
    held_out: list[Evaluation]


def course_of(checkpoint: Checkpoint) -> Course:
    facts = checkpoint.facts
    return Course.model_validate(facts.course) if facts.course else plain_course(facts.config, facts.data)


def plain_course(options: RawOptions, data: Json) -> Course:
    """Of a run that has never changed on the way, from its resolved options and the description of its data."""
    config, batch_size = CommonOptions.model_construct(**options), options["global_batch_size"]
    schedule = schedule_of(config, batch_size, data["samples"])
    epoch = epoch_samples(config, data["samples"], schedule.total_steps * batch_size)
    phase = Phase(
        first_step=0,
        first_sample=0,
        last_step=schedule.total_steps,
        batch_size=batch_size,
        sample_offset=0,
        order_count=1,
        options=dict(options),
        schedule=schedule,
        saving=Cadence(_epochs_between_saves(config) * epoch, batch_size),
    )
    orders = [order_of(config, data, 0)]
    return Course(parent=None, options=dict(options), first_model=_sizes(options), phases=[phase], orders=orders)


def order_of(config: CommonOptions, data: Json, first_sample: int) -> DataOrder:
    """Release 0.1.0 described a mixture only as a whole."""
    sources = data.get("sources") or {data["fingerprint"]: data["samples"]}
    lanes = None
    if "lanes" in (config.data_order or ""):
        count, block, batch_size = map(resolved, (config.lanes, config.shuffle_block, config.global_batch_size))
        lanes = Lanes(count=count, block=block, batch_size=batch_size)
    return DataOrder(
        first_sample=first_sample,
        ids=list(sources),
        sizes=list(sources.values()),
        factors=[factor for _, factor in data["weighting"]] if data["weighting"] and len(sources) > 1 else None,
        seed=config.seed,
        read_run=resolved(config.read_run),
        lanes=lanes,
    )


def architecture_of(config: TrainConfig, recipe: Recipe) -> Json:
    if recipe.own_model:
        return recipe.own_model.read_architecture(config)
    return read_architecture(config, siglip=bool(config.siglip), cache_dir=config.cache_dir)


def open_phases(
    configs: Sequence[TrainConfig], recipe: Recipe, outset: Outset, world: World, world_size: int
) -> list[OpenPhase]:
    """Those that are not yet over. What their options leave open stays as the first launch chose it."""
    stored, first = outset.stored_phases, outset.number
    _check_past_phases(configs, stored[: first + 1])
    opened: list[OpenPhase] = []
    for number, config in list(enumerate(configs))[first:]:
        is_resumed = outset.is_resumed and not opened
        own = stored[number].options if number < len(stored) else None
        if own and (
            is_resumed or own.get("phases", ())[number : number + 1] == list(config.phases[number : number + 1])
        ):
            earlier, keeps_batch = own, outset.is_resumed or _has_same_rank_batch(config, own)
        elif opened:
            earlier = opened[-1].config.model_dump(mode="json")
            keeps_batch = not configs[number - 1].global_batch_size and _has_same_rank_batch(config, earlier)
        else:
            earlier = outset.last_phase.options if outset.last_phase else {}
            keeps_batch = _has_same_rank_batch(config, earlier)
        if keeps_batch and not config.global_batch_size:
            batch = {
                "batch_size": config.batch_size or DEFAULT_BATCH_SIZE,
                "global_batch_size": earlier["global_batch_size"],
            }
            config = config.model_copy(update=batch)
        with in_phase(config, number):
            opened.append(_open_phase(config, recipe, earlier, is_resumed, world, world_size))
    return opened


def lay_out(config: TrainConfig, opened: Sequence[OpenPhase], outset: Outset) -> Course:
    """`config` is the whole run's."""
    before, last_phase, number = outset.before, outset.last_phase, outset.number
    step, seen = outset.step, last_phase.samples_at(outset.step) if last_phase else 0
    orders = before.orders[: last_phase.order_count] if before and last_phase else []
    first_step, first_sample = (step, seen) if config.phases else (0, 0)
    if outset.stored_phases and last_phase:
        first_step, first_sample = last_phase.first_step, last_phase.first_sample
    spans: list[_Span] = []
    for each in opened:
        own, order = each.config, order_of(each.config, each.data.describe(), seen)
        if outset.is_resumed and not spans:  # anything else is refused
            orders[-1] = order.model_copy(update={"first_sample": orders[-1].first_sample})
        elif not orders or not orders[-1].goes_on_as(order):
            orders.append(order)
        batch_size, sizes = resolved(own.global_batch_size), batch_sizes_of(own)
        offset = seen - sizes.samples_in(step)
        origin = first_sample if own.total_samples else first_sample_of_data(orders)
        by_samples = sizes.steps_within(origin + samples_asked(own, len(each.data.source)) - offset)
        last_step = first_step + own.max_steps if own.max_steps else by_samples
        with in_phase(config, number + len(spans)):
            _check_length(config, range(first_step, last_step), step, batch_size)
        spans.append(
            _Span(step, first_step, first_sample, last_step, sizes if sizes.vary else batch_size, offset, len(orders))
        )
        step = first_step = last_step
        seen = first_sample = sizes.samples_in(last_step) + offset
    if outset.is_branch and step <= outset.step:
        raise InputError(
            f"{resolved(outset.parent).checkpoint} has taken {outset.step:,} steps, and the new run would end at step "
            f"{max(0, step):,}. Its length includes its parent's: raise --max-steps, --total-samples or --epochs."
        )

    phases, earlier = outset.stored_phases[:number], last_phase.schedule if last_phase else None
    for each, span in zip(opened, spans, strict=True):
        is_own = has_own_schedule(config, len(phases))
        steps, ending = (range(span.first_step, span.last_step), each) if is_own else (range(step), opened[-1])
        epoch = epoch_samples(ending.config, len(ending.data.source), seen)
        schedule = schedule_over(steps, each.config, round(batch_sizes_of(ending.config).mean), epoch)
        schedule = replace(schedule, total_steps=step, last_step=steps.stop if is_own else None)
        if span.first_step and asks_for_no_warmup(config, len(phases)):  # a branch's first phase too
            schedule = replace(schedule, warmup=0)
        if outset.taken_over_at and schedule.rewarmup and not phases:
            schedule = replace(schedule, rewarmup_step=outset.taken_over_at)
        asks_anew = len(phases) > number and "rewarmup" in config.phases[len(phases)]
        earlier = _going_on(schedule, earlier, span.begins_at, asks_anew)
        facts = {name: value for name, value in span._asdict().items() if name in Phase.model_fields}
        phase = Phase(**facts, options=each.config.model_dump(mode="json"), schedule=earlier, saving=Cadence(0, 1))
        period = _epochs_between_saves(each.config) * epoch_samples(each.config, len(each.data.source), seen)
        phases.append(phase.model_copy(update={"saving": cadence_of(period, each.config, phase, orders)}))
    options = config.model_dump(mode="json") if config.phases else phases[0].options
    first_model = before.first_model if before else _sizes(phases[0].options)
    return Course(parent=outset.parent, options=options, first_model=first_model, phases=phases, orders=orders)


def cadence_of(period: int, config: CommonOptions, phase: Phase, orders: list[DataOrder]) -> Cadence:
    """For some epochs, given in samples."""
    return Cadence(period, phase.batch_size, phase.sample_offset - _first_sample_of_epochs(config, phase, orders))


def augmentation_ramp(config: CommonOptions, data: TrainingData, course: Course, phase: Phase) -> Ramp | None:
    if config.aug_ramp_start is None and config.aug_ramp_epochs is None:
        return None
    epoch, origin = (
        epoch_samples(config, len(data.source), course.total_samples),
        _first_sample_of_epochs(config, phase, course.orders),
    )
    first = origin + (config.aug_ramp_start or 0) * epoch
    last = course.total_samples if config.aug_ramp_epochs is None else first + config.aug_ramp_epochs * epoch
    return Ramp(first - phase.sample_offset, last - phase.sample_offset, phase.batch_size)


class _Span(NamedTuple):
    begins_at: int  # in this launch
    first_step: int
    first_sample: int
    last_step: int
    batch_size: int | BatchSizes
    sample_offset: int
    order_count: int


def _open_phase(
    config: TrainConfig, recipe: Recipe, earlier: RawOptions, is_resumed: bool, world: World, world_size: int
) -> OpenPhase:
    refuse_naflex_options(config, recipe)
    architecture = architecture_of(config, recipe)
    config = with_seq_lens(config, architecture, recipe)
    config = config.model_copy(update={"siglip": is_siglip(architecture) if config.siglip is None else config.siglip})
    loss = recipe.choose_loss(config, architecture)
    if earlier:
        config = with_stored_order(config, earlier) if is_resumed else with_earlier_order(config, earlier)
    data, held_out = open_split_data(config, recipe, world)
    if config.global_batch_size is None:
        config = config.model_copy(update={"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
    global_size = config.global_batch_size or (config.batch_size or 0) * world_size * config.accum_freq
    read_run = earlier.get("read_run", 1)
    if not is_resumed and earlier.get("train_data") != config.train_data:
        read_run = max(read_run, data.usual_read_run(global_size))
    config = config.model_copy(update={"global_batch_size": global_size, "read_run": config.read_run or read_run})
    refuse_lanes(config, data)
    return OpenPhase(with_chosen_order(config, data, world_size), architecture, loss, data, held_out)


def _has_same_rank_batch(config: CommonOptions, earlier: RawOptions) -> bool:
    own = config.batch_size or DEFAULT_BATCH_SIZE, config.accum_freq
    return own == (earlier.get("batch_size"), earlier.get("accum_freq"))


def _check_past_phases(configs: Sequence[TrainConfig], begun: Sequence[Phase]) -> None:
    if len(configs) < len(begun):
        raise InputError(
            f"The run is in phase {len(begun)}, and now has only {len(configs)} phase(s). Put the others back."
        )
    for number, (config, phase) in enumerate(zip(configs, begun[:-1], strict=False), start=1):
        if any(phase.options[name] != getattr(config, name) for name in LENGTHS[1:]):
            raise InputError(f"Phase {number} is over, and now has another length. Add new phases after the others.")


def _check_length(config: TrainConfig, steps: range, done: int, batch_size: int) -> None:
    if config.phases and not steps:
        raise InputError(f"it is shorter than one batch of {batch_size:,}. Lengthen it, or lower the batch size.")
    if config.phases and steps.stop < done:
        raise InputError(f"it would end at step {steps.stop:,}, and {done:,} are done. Lengthen it.")


def _going_on(schedule: Schedule, earlier: Schedule | None, step: int, asks_anew: bool) -> Schedule:
    """With the new warmup that `--rewarmup` asks for, which begins wherever the schedule changes."""
    if earlier is None or not step:
        return schedule
    if (kept := replace(schedule, rewarmup_step=earlier.rewarmup_step)) == earlier and not asks_anew:
        return kept
    if schedule.rewarmup:
        return replace(schedule, rewarmup_step=step)
    before, after = earlier(step - 1), schedule(step)
    is_planned = step == schedule.first_step and schedule.warmup
    if step < schedule.total_steps and after > _NOTABLE_JUMP * max(before, earlier(step)) and not is_planned:
        steps = max(1, min(earlier.warmup or schedule.total_steps, (schedule.total_steps - step) // 10))
        log.warning(
            f"The learning rate jumps from {before:.2e} to {after:.2e} after step {step:,}, which can undo some of "
            f"the training. For a new warmup, add --rewarmup {steps}."
        )
    return schedule


def _first_sample_of_epochs(config: CommonOptions, phase: Phase, orders: list[DataOrder]) -> int:
    return 0 if config.num_checkpoints else first_sample_of_data(orders[: phase.order_count])


def _epochs_between_saves(config: CommonOptions) -> int:
    return config.save_frequency or bool(config.num_checkpoints)


def _sizes(options: RawOptions) -> Json:
    return {name: options.get(name) for name in MODEL_CHANGES}
