"""Evaluating a finished model: on the data that is given, or on DataComp's suite."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from clipmill.config.train_config import RECIPE_OPTIONS
from clipmill.distributed import World
from clipmill.engine.precision import compute_dtype
from clipmill.errors import ClipmillError, InputError, did_you_mean, listing
from clipmill.evaluation.encoder import Encoder
from clipmill.evaluation.imagenet import open_imagenet
from clipmill.evaluation.metrics import Scores
from clipmill.evaluation.results import ResultLine, Results, result_line
from clipmill.evaluation.suite import open_suite_task
from clipmill.evaluation.task import Task
from clipmill.evaluation.task_factory import open_recognised, recipe_tasks
from clipmill.evaluation.tasklist import DATACOMP, Average, Entry, averages, read_tasklist
from clipmill.models.weights import digest_of
from clipmill.options.base import refuse_changed
from clipmill.options.common import CommonOptions
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.recipes.lookup import model_kinds
from clipmill.registry import RECIPE_EVAL_OPTIONS
from clipmill.run.inference_world import inference_world
from clipmill.run.load import open_model
from clipmill.sources.snapshots import require_same_snapshots
from clipmill.storage.files import publish_text
from clipmill.storage.urls import Place
from clipmill.terminal import log


@dataclass(frozen=True)
class ChosenWeights:
    """Which of a run's weights to score."""

    ema: bool = False
    alphas: Sequence[float] = ()
    allowed: Sequence[str] = ()  # the import paths of a model's parts


@dataclass(frozen=True)
class _Variant:
    encoder: Encoder
    config: CommonOptions
    step: int | None
    ema: bool
    alpha: float | None

    def score(self, task: Task) -> Scores:
        with self.encoder.world.timed(f"evaluating on {task.name}"):
            return task.score(self.encoder)

    def labelled(self, line: ResultLine) -> ResultLine:
        return line | ({"ema": True} if self.ema else {}) | ({} if self.alpha is None else {"alpha": self.alpha})

    @property
    def suffix(self) -> str:
        return ("_ema" if self.ema else "") + ("" if self.alpha is None else f"_alpha{self.alpha:g}")

    @property
    def digest(self) -> str:
        """Of all that decides the scores."""
        built = self.encoder.built
        facts: list[object] = [digest_of(built.model), built.architecture, built.preprocess]
        if self.encoder.dtype != torch.float32:
            facts.append(self.encoder.dtype)
        described = json.dumps(facts, default=str)
        return hashlib.sha256(described.encode()).hexdigest()[:32]


def evaluate(
    config: CommonOptions,
    weights: ChosenWeights,
    data_paths: Sequence[str],
    kind: str | None,
    show: Callable[[ResultLine], None],
) -> None:
    """Show a line of DataComp's `eval_results.jsonl` for each data set and blend."""
    with inference_world(config) as world:
        require_same_snapshots([*data_paths, config.val_data], world)
        tasks = [open_recognised(path, config, world, kind) for path in data_paths]
        tasks += [open_imagenet(path, config, world) for path in (config.imagenet_val, config.imagenet_v2) if path]
        if config.val_data:
            tasks.append(open_recognised(config.val_data, config, world, flag="--val-data"))
        for special in recipe_tasks().values():
            if not any(isinstance(task, special) for task in tasks):
                refuse_changed(config, special.own_options, f"needs {special.needed_data} as --data. Or remove it.")
        for variant in _variants(config, weights, world):
            if not (built := variant.encoder.built).is_dual_encoder:
                tasks = _tasks_of_kind(built.kind, tasks, data_paths, config, world, kind)
            for task in tasks:
                log.info(task.describe())
                show(variant.labelled(result_line(task.name, task.name, variant.score(task), task.main_metric)))


def evaluate_suite(
    config: CommonOptions,
    weights: ChosenWeights,
    tasklist: str | None,
    data_dir: Place,
    output_dir: Place,
    show: Callable[[ResultLine], None],
    show_average: Callable[[Average], None],
) -> None:
    entries = read_tasklist(tasklist) if tasklist else DATACOMP
    with inference_world(config) as world:
        if not world.on_main(data_dir.is_dir):
            raise InputError(f"There is no folder {data_dir}. Give --data-dir the one with the wds_*_test folders.")
        for variant in _variants(config, weights, world):
            if not (built := variant.encoder.built).is_dual_encoder:
                raise InputError(f"{config.model} is a {built.kind}, which DataComp's suite cannot score. Give --data.")
            main_metrics, failures = _score_suite(variant, entries, data_dir, output_dir, show)
            if failures:
                named = listing([f"{key}: {reason}" for key, reason in failures.items()], most=len(failures))
                message = f"{len(failures)} of {len(entries)} tasks could not be scored:{named}"
                if not main_metrics:
                    raise InputError(message)
                log.warning(message)
            means = averages(main_metrics)
            summary = {"step": variant.step, "averages": [mean._asdict() for mean in means], "not_scored": failures}
            path = output_dir / f"eval_summary{variant.suffix}.json"
            world.on_main(partial(publish_text, path, json.dumps(variant.labelled(summary), indent=2) + "\n"))
            for mean in means:
                show_average(mean)


def _tasks_of_kind(
    name: str, tasks: Sequence[Task], data_paths: Sequence[str], config: CommonOptions, world: World, asked: str | None
) -> list[Task]:
    """For a recipe's own kind of model. The data was opened before the model, so that mistakes in it show at once."""
    kind, reason = model_kinds()[name], f"does not apply to a {name}, which is scored by a task of its own."
    if asked:
        raise InputError(f"--task {reason}")
    tolerated = {name for group in RECIPE_OPTIONS.values() for name in group.tolerated}
    others = [option for option in RECIPE_EVAL_OPTIONS if option not in {*kind.eval_options, *tolerated}]
    refuse_changed(config, ["imagenet_val", "imagenet_v2", "template", *others], reason)
    paths = [*data_paths, config.val_data] if config.val_data else data_paths
    return [kind.task_for(task, path, config, world) for task, path in zip(tasks, paths, strict=True)]


def _score_suite(
    variant: _Variant, entries: Sequence[Entry], data_dir: Place, output_dir: Place, show: Callable[[ResultLine], None]
) -> tuple[dict[Entry, float | None], dict[str, str]]:
    """Each task's main metric, or why it has none."""
    world, path = variant.encoder.world, output_dir / f"eval_results{variant.suffix}.jsonl"
    results = world.on_main(lambda: Results.open(path, variant.digest, variant.step))
    finished, main_metrics, failures = dict(results.lines), {}, {}
    for entry in entries:
        try:
            line = _reused(entry, finished[entry.key]) if entry.key in finished else _scored(entry, data_dir, variant)
        except ClipmillError as error:
            log.warning(f"{entry.name} cannot be scored. {error}")
            failures[entry.key] = str(error).partition("\n")[0]
            continue
        line = variant.labelled(line)
        world.on_main(partial(results.add, line))
        main_metrics[entry] = line["metrics"]["main_metric"]
        show(line)
    return main_metrics, failures


def _scored(entry: Entry, data_dir: Place, variant: _Variant) -> ResultLine:
    task = open_suite_task(entry.key, data_dir, variant.config, variant.encoder.world)
    log.info(f"{entry.name}: {task.describe()}")
    return _line_of(entry, variant.score(task), task.main_metric)


def _reused(entry: Entry, line: ResultLine) -> ResultLine:
    """The task list may have been given another name or main metric since."""
    log.info(f"{entry.name} is scored already.")
    return _line_of(entry, line["metrics"], "main_metric")


def _line_of(entry: Entry, scores: dict[str, float | None], usual_metric: str | None) -> ResultLine:
    if entry.main_metric and entry.main_metric not in scores:
        hint = did_you_mean(entry.main_metric, scores)
        raise InputError(f"The task list asks for {entry.main_metric}, which this task does not report.{hint}")
    return result_line(entry.key, entry.name, scores, entry.main_metric or usual_metric)


def _variants(config: CommonOptions, weights: ChosenWeights, world: World) -> Iterator[_Variant]:
    """One model, whose weights change in place from each to the next."""
    opened = open_model(
        config, config.cache_dir, world, ema=weights.ema, blends=bool(weights.alphas), allowed=weights.allowed
    )
    built, checkpoint = opened.built, opened.checkpoint
    for name, kind in model_kinds().items():
        if name != built.kind:
            refuse_changed(config, kind.eval_options, f"is for {name}s, and {config.model} is not one. Remove it.")
    if not weights.alphas:
        opened.mention_alpha()
    dtype = compute_dtype(config.precision if "precision" in config.model_fields_set else "fp32")
    if dtype != torch.float32 and not built.is_dual_encoder:
        log.info(f"note: --precision has no effect on a {built.kind}, which is scored in float32.")
    batch_size, trained_with = config.batch_size or DEFAULT_BATCH_SIZE, checkpoint.facts.config if checkpoint else {}
    encoder = Encoder(
        built.model.to(world.device), built, world, batch_size, config, trained_with, config.fast_towers, dtype
    )
    alphas: list[float | None] = [*weights.alphas] or [None]
    for alpha in alphas:
        if alpha is not None:
            opened.blend(alpha)
        yield _Variant(encoder, config, checkpoint.step if checkpoint else None, weights.ema, alpha)
