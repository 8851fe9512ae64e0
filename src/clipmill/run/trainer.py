"""One launch of a run, from its options to its last checkpoint."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from clipmill.checkpoint.background import open_background
from clipmill.checkpoint.contents import RunFacts
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Augmenting, Hook
from clipmill.data.loader import StepLoader
from clipmill.distributed import World, join_world
from clipmill.engine.loop import run_steps
from clipmill.engine.precision import cuda_kernels
from clipmill.errors import ClipmillError, InputError
from clipmill.hooks.checkpoints import CheckpointHook
from clipmill.hooks.damage import DamageHook
from clipmill.hooks.evaluation import BestSoFar, EvaluationHook
from clipmill.hooks.health import HealthHook
from clipmill.hooks.histograms import Histograms
from clipmill.hooks.loggers import Record, open_recorder, require_destinations
from clipmill.hooks.profiler import ProfilerHook
from clipmill.hooks.stop import StopHook
from clipmill.hooks.throughput import Throughput
from clipmill.hooks.train_metrics import MetricsHook
from clipmill.options.yaml_files import to_yaml
from clipmill.run.assembly import Assembly, assemble
from clipmill.run.export_model import export_run
from clipmill.run.folder import RunFolder
from clipmill.run.launch_report import leave_gallery, leave_report, reported_launch
from clipmill.run.plan import RunPlan, format_summary, plan_run
from clipmill.run.workspace import Workspace, occupy
from clipmill.storage.files import publish, publish_text
from clipmill.storage.journal import DAMAGED, REJECTED, write_problems
from clipmill.storage.urls import Place
from clipmill.terminal import log, progress, show_logs


@dataclass(frozen=True)
class RunResult:
    folder: Place  # a `Path`, unless the run is in a bucket
    step: int
    total_steps: int
    checkpoint: Place | None  # None if the launch was to stop at step 0

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps


def train(config: TrainConfig | Mapping[str, Any], *, on_save: Callable[[Place], object] | None = None) -> RunResult:
    """Train or resume. Under torchrun, call this in every process.

    `on_save` is given each checkpoint once it is complete: on the first rank, in the thread that saves.
    Raises `InputError` for wrong options or data, and `ClipmillError` for other failures that have a cure.
    """
    show_logs()
    config = resolve(config if isinstance(config, TrainConfig) else merge_layers(("", config)))
    require_destinations(config)
    stopping = StopHook(config.stop_after_step, config.max_train_minutes)
    with (
        ExitStack() as signals,  # outermost, so that a repeated signal cannot spoil a clean exit
        join_world(config.device, config.dist_backend, config.no_set_device_rank, config.rank_timeout) as world,
        cuda_kernels(world.device, deterministic=config.deterministic),
        ExitStack() as launch,
    ):
        folder = RunFolder.of(config)
        held: list[Workspace] = []
        world.on_main(lambda: held.append(launch.enter_context(occupy(folder, config.remote_sync_frequency))))
        workspace = held[0] if held else None
        result = _launch(plan_run(config, folder, world), workspace, world, stopping, launch, signals, on_save)

        def export() -> None:
            if config.export != "none" and result.checkpoint and not stopping.is_in_a_hurry:
                export_run(result.checkpoint, config, folder.path / "export")

        world.on_main(export)
        return result


def _launch(
    plan: RunPlan,
    workspace: Workspace | None,
    world: World,
    stopping: StopHook,
    launch: ExitStack,
    signals: ExitStack,
    on_save: Callable[[Place], object] | None,
) -> RunResult:
    """Only the main rank has the `workspace`."""
    config, first, total = plan.config, plan.first_step, plan.schedule.total_steps
    steps = range(first, min(total, total if config.stop_after_step is None else config.stop_after_step))
    evaluated = world.on_main(lambda: [line["step"] for line in plan.folder.evaluations()] if plan.checkpoint else [])
    owes_last_evaluation = plan.evaluations and first == total and first not in evaluated
    if not steps and not owes_last_evaluation:
        world.on_main(lambda: workspace.complete(plan.checkpoint) if workspace else None)
        _restore_best(plan, workspace, world)
        if workspace and plan.checkpoint and plan.folder.holds(plan.checkpoint.path):
            leave_report(plan, workspace.path)  # the last launch may have been killed before it could
        why = "is finished" if first >= total else f"has reached --stop-after-step {config.stop_after_step}"
        log.info(f"{plan.folder.path} {why}: {first:,} of {total:,} steps are done.")
        return RunResult(plan.folder.path, first, total, plan.checkpoint.path if plan.checkpoint else None)

    parts = assemble(plan, world)
    if plan.ramp and not isinstance(parts.method.transform, Augmenting):
        raise InputError(f"--aug-ramp-start and --aug-ramp-epochs do not apply to --recipe {config.recipe}.")
    for line in format_summary(parts.summary):
        log.info(line)
    # Until here a signal ends the process at once, since there is nothing to save.
    signals.enter_context(stopping.catching_signals())
    record = _open_for_writing(plan, plan.side_files | parts.method.side_files, workspace, world, launch)
    outcome = launch.enter_context(reported_launch(plan, parts.state, workspace, world))
    saving = _saving(plan, parts, workspace, world, launch, on_save)
    hooks = [stopping, *_hooks(plan, parts, workspace, world, record, launch, saving, was_evaluated=first in evaluated)]
    if config.profile:
        hooks.append(ProfilerHook(workspace.path if workspace else None, steps))

    loader = StepLoader(plan.data.source, plan.data.sampler(config), parts.method.transform, plan.ramp)
    every = config.histogram_every_steps
    update = replace(parts.update, watch=Histograms(parts.built.model, record, every, world.is_main) if every else None)
    try:
        with loader.stream(steps, plan.split.micro_rows(world.rank), config.workers, world.device) as data:
            reason = run_steps(parts.state, update, data, plan.schedule, hooks, world)
    except torch.OutOfMemoryError:
        raise ClipmillError(
            f"A micro-batch of {plan.split.largest_micro_batch} does not fit in the GPU's memory. Pass "
            f"--grad-checkpointing, or --name {config.name} --global-batch-size {plan.split.global_size} "
            "with a lower --batch-size."
        ) from None
    step, outcome.stop_reason = parts.state.step, reason
    if step == total:
        leave_gallery(plan, parts, workspace, world, record)
    replaced = f" {parts.state.damaged_samples:,} damaged sample(s) were replaced." * bool(parts.state.damaged_samples)
    ending = f"Stopped ({reason})" if reason else "Finished"
    log.info(f"{ending} at step {step:,} of {total:,}.{replaced}{' The same command continues.' * bool(reason)}")
    return RunResult(plan.folder.path, step, total, plan.folder.stores[0].path_of(step))


def _open_for_writing(
    plan: RunPlan, side_files: Mapping[str, bytes], workspace: Workspace | None, world: World, launch: ExitStack
) -> Record:
    """The first change to the run's state, once nothing stands in the launch's way."""
    recorders = []

    def prepare() -> None:
        assert workspace
        folder = workspace.path
        workspace.rewind_to(plan.checkpoint)
        publish_text(folder / plan.folder.config.name, to_yaml(plan.config))
        for name, contents in side_files.items():
            with publish(folder / name) as file:
                file.write(contents)
        if plan.data.left_out:
            write_problems(folder / REJECTED, plan.data.left_out)
        workspace.copy_files()
        recorders.append(launch.enter_context(open_recorder(workspace.metrics, plan.config, folder, plan.first_step)))

    world.gather(None)  # every rank has read the checkpoint
    world.on_main(prepare)
    if plan.checkpoint:
        plan.checkpoint.local.release()
    return recorders[0] if world.is_main else lambda step, values: None


def _restore_best(plan: RunPlan, workspace: Workspace | None, world: World) -> tuple[int, float] | None:
    metric = plan.best_metric
    return world.on_main(lambda: workspace.restore_best(metric) if workspace else None) if metric else None


def _hooks(
    plan: RunPlan,
    parts: Assembly,
    workspace: Workspace | None,
    world: World,
    record: Record,
    launch: ExitStack,
    saving: CheckpointHook,
    *,
    was_evaluated: bool,
) -> list[Hook]:
    config, batch_size, total = plan.config, plan.split.global_size, plan.schedule.total_steps
    advance = launch.enter_context(progress("training", total, plan.first_step, plain_lines=False))
    evaluators = [task.evaluator(parts.built, world, plan.split.largest_micro_batch) for task in plan.evaluations]
    pace = Throughput(parts.update.grad_cache.stopwatch, world, config.workers, is_remote=plan.data.is_remote)
    best = None
    if plan.best_metric:
        kept = _restore_best(plan, workspace, world)
        best = BestSoFar(plan.best_metric, kept, parts.start_digest is not None, saving.keep_as_best, world)
    return [
        DamageHook(
            workspace.damaged if workspace else None,
            plan.folder.path / DAMAGED,
            batch_size,
            config.max_damaged_fraction,
            world,
        ),
        MetricsHook(record, advance, pace, config.log_every_n_steps, batch_size, total),
        HealthHook(config.log_every_n_steps, config.max_skipped_steps, parts.method.chance_loss(batch_size), total),
        saving,
        EvaluationHook(
            list(zip(evaluators, plan.evaluation_cadences, strict=True)),
            parts.evaluated_model,
            record,
            total,
            plan.first_step if was_evaluated else None,
            best,
            lambda: leave_gallery(plan, parts, workspace, world, record) if parts.state.step < total else None,
        ),
    ]


def _saving(
    plan: RunPlan,
    parts: Assembly,
    workspace: Workspace | None,
    world: World,
    launch: ExitStack,
    on_save: Callable[[Place], object] | None,
) -> CheckpointHook:
    config = plan.config
    facts = RunFacts(
        config.model_dump(mode="json"),
        parts.built.describe(),
        plan.data.describe(),
        asdict(plan.split),
        plan.origin,
        parts.start_digest,
    )
    # A checkpoint that needs no other rank is worth any wait.
    patience = None if world.is_main and not config.fsdp else config.rank_timeout
    return CheckpointHook(
        workspace.stores if workspace else plan.folder.stores,
        facts,
        config,
        plan.saving_cadence,
        plan.evaluation_cadences,
        launch.enter_context(open_background(world, patience)),
        world,
        saved_step=plan.first_step if plan.checkpoint and plan.folder.holds(plan.checkpoint.path) else None,
        before_remote_write=workspace.copy_files if workspace else lambda: None,
        after_save=[lambda snapshot: on_save(plan.folder.stores[0].path_of(snapshot.step))] if on_save else [],
    )
