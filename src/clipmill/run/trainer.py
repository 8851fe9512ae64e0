"""One launch of a run, from its options to its last checkpoint."""

import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial

import torch

from clipmill.checkpoint.background import open_background
from clipmill.checkpoint.contents import RunFacts
from clipmill.checkpoint.discovery import open_named
from clipmill.config.course import COURSE
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve, with_name
from clipmill.config.scales import with_scale
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Hook, StepData
from clipmill.data.loader import StepLoader
from clipmill.distributed import World, join_world
from clipmill.engine.loop import run_steps
from clipmill.engine.precision import cuda_kernels
from clipmill.errors import ClipmillError
from clipmill.hooks.callback import Callback, CallbackHook, StopAfterEvaluation
from clipmill.hooks.checkpoints import CheckpointHook
from clipmill.hooks.damage import DamageHook
from clipmill.hooks.evaluation import BestSoFar, EvaluationHook
from clipmill.hooks.health import HealthHook
from clipmill.hooks.histograms import Histograms
from clipmill.hooks.loggers import LogMetrics, Metric, check_loggers, open_loggers
from clipmill.hooks.profiler import ProfilerHook
from clipmill.hooks.stop import StopHook
from clipmill.hooks.text_logs import log_parameter_groups, more_logs
from clipmill.hooks.throughput import Throughput
from clipmill.hooks.train_metrics import MetricsHook
from clipmill.hooks.wandb_id import keep_wandb_id
from clipmill.images.crop import enough_side
from clipmill.images.decode import is_large_jpeg
from clipmill.interruption import Interrupted, interruptible, nothing_to_save
from clipmill.models.naflex import largest_size
from clipmill.options.base import RawOptions, resolved
from clipmill.options.yaml_files import to_yaml
from clipmill.recipes.lookup import find_recipe
from clipmill.recipes.recipe import Recipe
from clipmill.run.build import BuiltRun, build_run
from clipmill.run.course import course_of
from clipmill.run.dry_run import try_later_data
from clipmill.run.export_model import export_run
from clipmill.run.folder import RunFolder
from clipmill.run.launch_report import leave_gallery, leave_report, reported_launch
from clipmill.run.parent import copy_parents_metrics, refuse_own_parent
from clipmill.run.phase_trials import try_later_models
from clipmill.run.plan import RunPlan, plan_run
from clipmill.run.plan_summary import format_summary
from clipmill.run.rescore import best_definition, rescore_checkpoints
from clipmill.run.result import RunResult, with_metrics
from clipmill.run.resume import refuse_foreign_folder
from clipmill.run.workspace import Workspace, occupy
from clipmill.sources.snapshots import require_same_snapshots
from clipmill.sources.spot_check import spot_check
from clipmill.storage.files import publish, publish_text
from clipmill.storage.journal import DAMAGED, REJECTED, write_problems
from clipmill.storage.urls import Place
from clipmill.terminal import log, progress, show_logs


def train(
    config: TrainConfig | RawOptions,
    *,
    on_save: Callable[[Place], object] | None = None,
    callback: Callback | None = None,
) -> RunResult:
    """Train or resume. Every rank calls this. `clipmill.train` describes the arguments."""
    show_logs()
    config = with_scale(config if isinstance(config, TrainConfig) else merge_layers(("", config)))
    recipe = find_recipe(config)
    config = with_name(config) if config.continue_from else resolve(config, recipe.options)
    check_loggers(config)
    stop = StopHook(config.stop_after_step, config.max_train_minutes)
    with (
        ExitStack() as signals,  # outermost, so that a repeated signal cannot spoil a clean exit
        join_world(config.device, config.dist_backend, config.no_set_device_rank, config.rank_timeout) as world,
        Trainer(world, stop, on_save, callback) as trainer,
    ):
        trainer.make_plan(config, recipe)
        if trainer.has_work():
            trainer.build()
            trainer.try_later_phases()
            # Until here a signal ends the process at once, since there is nothing to save.
            signals.enter_context(stop.catching_signals())
            result = trainer.fit()
        else:
            result = trainer.tidy_up()
        trainer.export(result)
        return world.on_main(lambda: with_metrics(result, resolved(trainer.workspace), trainer.plan.best_metric))


class Trainer(ExitStack):
    """Owns the state of one launch on one rank, and closes all that it has opened when its `with` block ends."""

    plan: RunPlan  # set by `make_plan`
    parts: BuiltRun  # set by `build`

    def __init__(
        self, world: World, stop: StopHook, on_save: Callable[[Place], object] | None, callback: Callback | None = None
    ) -> None:
        super().__init__()
        self.world = world
        self.stop = stop
        self.on_save = on_save
        self.on_event = callback
        self.workspace: Workspace | None = None  # only the main rank writes to the run folder
        self.log_metrics: LogMetrics = lambda step, values: None
        self.steps = range(0)  # those of this phase in this launch
        self.was_evaluated = False  # at the step that they start from

    def make_plan(self, config: TrainConfig, recipe: Recipe) -> None:
        """Lock the run folder, open the data and the checkpoint, and work out the batch and the schedule."""
        folder = RunFolder.of(config)
        require_same_snapshots(
            [config.train_data, config.val_data, config.zeroshot_data, str(config.phases)], self.world
        )

        def lock_folder() -> None:
            refuse_own_parent(config, folder)
            refuse_foreign_folder(config, folder)  # before the log is opened there
            self.workspace = self.enter_context(occupy(folder, config.remote_sync_frequency))

        self.world.on_main(lock_folder)
        self.enter_context(more_logs(config, folder.path, self.world))
        self._follow(plan := plan_run(config, recipe, folder, self.world))
        check_loggers(plan.config)
        self.enter_context(cuda_kernels(self.world.device, deterministic=plan.config.deterministic))
        if plan.checkpoint:
            evaluated = self.world.on_main(lambda: [line["step"] for line in folder.evaluations()])
            self.was_evaluated = plan.first_step in evaluated
        if plan.later and plan.first_step == plan.phase.last_step and not self.has_work():
            self._follow(plan.next_phase(plan.checkpoint))
            self.was_evaluated = True  # this step's scores are those of the phase that took it

    def has_work(self) -> bool:
        plan = self.plan
        is_over = plan.first_step == plan.phase.last_step
        owes_last_evaluation = is_over and plan.evaluations and not self.was_evaluated and not plan.is_branch
        return bool(self.steps or owes_last_evaluation)

    def build(self) -> None:
        """Create the model, the objective and the optimizer, and restore the checkpoint."""
        self.parts = build_run(self.plan, self.world)
        for line in format_summary(self.parts.summary):
            log.info(line)
        log_parameter_groups(self.parts.state.optimizer, self.parts.state.weights.parameters())

    def try_later_phases(self) -> None:
        """Unless an earlier launch has done so with the same options."""
        plan = self.plan
        stored = course_of(plan.checkpoint) if plan.checkpoint and plan.resumes_own_checkpoint else None
        if plan.later and not (stored and stored.phases[plan.number + 1 :] == plan.course.phases[plan.number + 1 :]):
            log.info(f"checking the {len(plan.later)} later phase(s)")
            self.world.on_main(lambda: try_later_data(plan))
            self.world.on_main(lambda: try_later_models(plan, self.parts.built))

    def fit(self) -> RunResult:
        """Train through the phases. Each begins from the last checkpoint of the one before, as a resumed run does."""
        world = self.world
        world.gather(None)  # every rank has read the checkpoint
        world.on_main(self._open_for_writing)
        ending = self.enter_context(reported_launch(self.plan, self._step, self.workspace, world))
        reason = self._prepare(lambda: rescore_checkpoints(self.plan, self.parts, self.workspace, world))
        while not reason:
            with ExitStack() as phase:
                ending.stop_reason = self._fit_phase(phase)
                if ending.stop_reason or not self.plan.later:
                    return self._conclude(ending.stop_reason)
            reason = self._prepare(self._begin_next_phase)
        ending.stop_reason = reason
        return self._conclude(reason)

    def _prepare(self, action: Callable[[], None]) -> str | None:
        """Do work that comes before a phase's steps. Returns the reason to stop, if one cuts it short."""
        try:
            with nothing_to_save():
                action()
        except Interrupted as interruption:
            if not self.world.all_raised(interruption):
                raise
            self.stop.note_work_left()
            vars(self).pop("parts", None)  # they may be half built, or hold an earlier step
            return str(interruption)
        return None

    def _follow(self, plan: RunPlan) -> None:
        last, stop = plan.phase.last_step, plan.config.stop_after_step
        self.plan, self.steps = plan, range(plan.first_step, last if stop is None else min(last, stop))

    def _step(self) -> int:
        return self.parts.state.step if hasattr(self, "parts") else self.plan.first_step

    def _begin_next_phase(self) -> None:
        plan = self.plan
        path = plan.folder.stores[0].path_of(plan.phase.last_step) if self.steps else resolved(plan.checkpoint).path
        self._follow(plan.next_phase(None))
        self.was_evaluated = True
        del self.parts  # two models may not fit
        torch.compiler.reset()
        gc.collect()
        self._follow(plan.next_phase(resolved(open_named(path, self.world))))
        self.build()
        self.world.gather(None)
        self.world.on_main(self._write_side_files)

    def _fit_phase(self, opened: ExitStack) -> str | None:
        """Returns the reason to stop, if there is one. Its last save is complete once `opened` closes."""
        plan, parts, world, config = self.plan, self.parts, self.world, self.plan.config
        if plan.checkpoint:
            plan.checkpoint.local.release()
        hooks = self._hooks(opened)
        update = parts.update
        if every := config.histogram_every_steps:
            watch = Histograms(parts.state.weights.parameters(), self.log_metrics, every, world.is_main)
            update = replace(update, watch=watch)
        loader = StepLoader(
            plan.data.source, plan.sampler(world), parts.method.transform, plan.ramp, plan.data.is_exact, plan.naflex
        )
        rows, rows_at = plan.split.micro_rows(world.rank), partial(plan.micro_rows_at, rank=world.rank)
        try:
            with loader.stream(self.steps, rows, config.workers, world.device, world.timeout, rows_at) as own:
                data = _begun_together(own, world)
                reason = run_steps(parts.state, update, data, plan.schedule, hooks, world, plan.phase.last_step)
        except Interrupted as interruption:  # on every rank, and the last finished step is saved
            self.stop.note_work_left()
            return str(interruption)
        except torch.OutOfMemoryError:
            raise ClipmillError(
                f"A micro-batch of {plan.split.largest_micro_batch} does not fit in the GPU's memory. Pass "
                f"--grad-checkpointing, or --name {config.name} --global-batch-size {plan.split.global_size} "
                "with a lower --batch-size."
            ) from None
        is_at_the_limit = config.stop_after_step is not None and parts.state.step >= config.stop_after_step
        return reason or ("--stop-after-step" if plan.later and is_at_the_limit else None)

    def tidy_up(self) -> RunResult:
        """With no step to take, finish what a killed launch may have left undone."""
        plan, workspace = self.plan, self.workspace
        first, total = plan.first_step, plan.schedule.total_steps
        self.world.on_main(lambda: workspace.complete(plan.checkpoint) if workspace else None)
        self._restore_best()
        if workspace and plan.resumes_own_checkpoint:
            leave_report(plan, workspace.path)
        why = "is finished" if first >= total else f"has reached --stop-after-step {plan.config.stop_after_step}"
        log.info(f"{plan.folder.path} {why}: {first:,} of {total:,} steps are done.")
        return RunResult(plan.folder.path, first, total, plan.checkpoint.path if plan.checkpoint else None)

    def export(self, result: RunResult) -> None:
        def write() -> None:
            if self.plan.config.export != "none" and result.checkpoint and not self.stop.is_in_a_hurry:
                export_run(result.checkpoint, self.plan.config, result.folder / "export")

        self.world.on_main(write)

    def _open_for_writing(self) -> None:
        """The first change to the run's state, once nothing stands in the launch's way."""
        plan, workspace = self.plan, self.workspace
        assert workspace, "only the main rank writes"
        workspace.rewind_to(None if plan.is_branch else plan.checkpoint)
        keep_wandb_id(plan.run_config, workspace.path / plan.folder.config.name)
        publish_text(workspace.path / plan.folder.config.name, to_yaml(plan.run_config))
        if plan.checkpoint and plan.is_branch:
            copy_parents_metrics(plan.checkpoint, workspace.path)
        if not plan.course.is_plain or (workspace.path / COURSE).exists():
            publish_text(workspace.path / COURSE, plan.course.model_dump_json())
        self._write_side_files()
        self.log_metrics = self.enter_context(
            open_loggers(workspace.metrics, plan.run_config, workspace.path, plan.first_step)
        )

    def _write_side_files(self) -> None:
        plan, workspace = self.plan, resolved(self.workspace)
        for name, contents in (plan.side_files | self.parts.method.side_files).items():
            with publish(workspace.path / name) as file:
                file.write(contents)
        if plan.data.left_out:
            write_problems(workspace.path / REJECTED, plan.data.left_out)
        workspace.copy_files()

    def _hooks(self, opened: ExitStack) -> list[Hook]:
        """In the order in which they run after a step."""
        plan, parts, world, workspace, config = self.plan, self.parts, self.world, self.workspace, self.plan.config
        total, chance_loss = plan.schedule.total_steps, parts.method.chance_loss
        checkpoints = self._checkpoint_hook(opened)
        advance = opened.enter_context(progress("training", total, plan.first_step, plain_lines=False))
        throughput = Throughput(
            parts.update.grad_cache.stopwatch,
            world,
            config.workers,
            is_remote=plan.data.is_remote,
            has_large_jpegs=self._has_large_jpegs,
        )
        damaged = workspace.damaged if workspace else None
        callback = CallbackHook(self.on_event, total, world) if any(world.gather(self.on_event is not None)) else None
        hooks = [
            self.stop,
            *([callback] if callback else []),
            DamageHook(damaged, plan.folder.path / DAMAGED, plan.phase.samples_at, config.max_damaged_fraction),
            MetricsHook(
                self.log_metrics,
                advance,
                throughput,
                config.log_every_n_steps,
                plan.phase.samples_at,
                total,
            ),
            HealthHook(
                config.log_every_n_steps,
                config.max_skipped_steps,
                lambda step: chance_loss(plan.batch_size_at(step)),
                total,
            ),
            checkpoints,
            self._evaluation_hook(checkpoints, callback),
        ]
        if callback:
            hooks.append(StopAfterEvaluation(callback, checkpoints.save_now))
        if config.profile:
            hooks.append(ProfilerHook(workspace.path if workspace else None, self.steps))
        return hooks

    def _checkpoint_hook(self, opened: ExitStack) -> CheckpointHook:
        plan, parts, workspace, config = self.plan, self.parts, self.workspace, self.plan.config
        options, model, data = config.model_dump(mode="json"), parts.built.describe(), plan.data.describe()
        # A checkpoint that needs no other rank is worth any wait.
        patience = None if self.world.is_main and not config.fsdp else config.rank_timeout
        course = None if plan.course.is_plain else plan.course.model_dump(mode="json")
        return CheckpointHook(
            stores=workspace.stores if workspace else plan.folder.stores,
            facts=RunFacts(
                options,
                model,
                data | best_definition(plan) | plan.start.kept,
                asdict(plan.split),
                plan.start.origin,
                parts.start_digest,
                course,
            ),
            options=config,
            is_sharded=config.fsdp,
            by_epochs=plan.phase.saving,
            is_kept_by_default=plan.course.keeps_checkpoint_of,
            evaluations=plan.evaluation_cadences,
            background=opened.enter_context(open_background(self.world, patience)),
            world=self.world,
            saved_step=plan.first_step if plan.resumes_own_checkpoint else None,
            before_remote_write=workspace.copy_files if workspace else lambda: None,
            on_save=self.on_save,
        )

    def _evaluation_hook(self, checkpoints: CheckpointHook, callback: CallbackHook | None) -> EvaluationHook:
        plan, parts, world, total = self.plan, self.parts, self.world, self.plan.schedule.total_steps
        evaluators = [task.evaluator(parts.built, world, plan.split.largest_micro_batch) for task in plan.evaluations]
        best = None
        if plan.best_metric:
            is_pretrained = parts.start_digest is not None
            best = BestSoFar(plan.best_metric, self._restore_best(), is_pretrained, checkpoints.keep_as_best, world)

        def illustrate() -> None:
            if parts.state.step < total:  # the last gallery waits until the last checkpoint is safe
                leave_gallery(plan, parts, self.workspace, world, self.log_metrics)

        def record(step: int, scores: Mapping[str, Metric]) -> None:
            self.log_metrics(step, scores)
            if callback:
                callback.note_evaluation(step, scores)

        tasks = list(zip(evaluators, plan.evaluation_cadences, strict=True))
        last_evaluated = plan.first_step if self.was_evaluated else None
        return EvaluationHook(
            tasks,
            parts.evaluated_model,
            record,
            plan.phase.last_step,
            last_evaluated,
            best,
            world,
            checkpoints.save_now,
            illustrate,
        )

    def _has_large_jpegs(self) -> bool:
        """That are still decoded whole, judging by a few."""
        config, data = self.plan.config, self.plan.data
        if config.scaled_decoding or data.streams:
            return False
        side = enough_side(largest_size(self.parts.built.preprocess, config), config.aug_cfg)
        try:
            records = interruptible(lambda: list(spot_check(data.source, most=16)))
        except ClipmillError:  # the loader meets it too, and then every rank saves
            return False
        are_large = [is_large_jpeg(record.image, side) for record in records]
        return 4 * sum(are_large) > len(are_large)

    def _restore_best(self) -> tuple[int, float] | None:
        metric, workspace = self.plan.best_metric, self.workspace
        return self.world.on_main(lambda: workspace.restore_best(metric) if workspace else None) if metric else None

    def _conclude(self, stop_reason: str | None) -> RunResult:
        plan, step, total = self.plan, self._step(), self.plan.schedule.total_steps
        parts = getattr(self, "parts", None)
        if parts and step == total:
            leave_gallery(plan, parts, self.workspace, self.world, self.log_metrics)
        ending = f"Stopped ({stop_reason})" if stop_reason else "Finished"
        message = f"{ending} at step {step:,} of {total:,}."
        if parts and parts.state.damaged_samples:
            message += f" {parts.state.damaged_samples:,} damaged sample(s) were replaced."
        if stop_reason:
            message += " The same command continues."
        log.info(message)
        checkpoint: Place | None = plan.folder.stores[0].path_of(step)
        if step == plan.first_step and plan.checkpoint:
            checkpoint = plan.checkpoint.path
        elif step == 0:
            checkpoint = None
        return RunResult(plan.folder.path, step, total, checkpoint)


def _begun_together(data: Iterator[StepData], world: World) -> Iterator[StepData]:
    """No vote comes before a launch's first step, so here the ranks learn whether each has its data."""
    first: list[StepData] = []
    world.on_all(lambda: first.extend(itertools.islice(data, 1)))
    if first:
        yield first.pop()
    yield from data
