from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from clipmill.config.arguments import Data, Names, PathName, public_function
from clipmill.config.layers import merge_layers
from clipmill.config.model_choice import Model, ModelChoice, choose_model
from clipmill.config.resolve import with_absolute_paths
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError, did_you_mean
from clipmill.options.base import RawOptions, changed_among, flag_of
from clipmill.options.data import READING_OPTIONS
from clipmill.options.model import ModelOptions
from clipmill.options.paths import absolute
from clipmill.options.values import ONE_OR_MORE, Share
from clipmill.registry import RECIPE_EVAL_OPTIONS, RECIPE_TASKS
from clipmill.storage.urls import Place, place_of

if TYPE_CHECKING:
    from clipmill.evaluation.tasklist import Average

TASKS = ("classification", "retrieval", *RECIPE_TASKS)
SUITE_ARGUMENTS = ("train_output_dir", "use_model", "data_dir", "tasklist", "output_dir")
_SETS = ("imagenet_val", "imagenet_v2", "val_data")
EVAL_OPTIONS = (
    *("template", *_SETS, "val_num_samples"),
    *(name for name in ModelOptions.model_fields if name not in ("model", "pretrained_image")),
    *(*READING_OPTIONS, "caption_per_line", "max_damaged_fraction"),
    *("batch_size", "workers", "device", "fast_towers", "deterministic", "cache_dir", "index_cache"),
    *("rank_timeout", "val_data_args", *RECIPE_EVAL_OPTIONS),
)


@dataclass(frozen=True)
class Scores:
    """The metrics of one model on one dataset."""

    key: str
    dataset: str
    metrics: dict[str, float | None]  # with `main_metric`. Accuracies and recalls are fractions
    ema: bool = False
    alpha: float | None = None


@dataclass(frozen=True)
class EvalResult:
    """What `eval` measured."""

    scores: list[Scores] = field(default_factory=list)  # for each alpha, and within that for each dataset
    averages: list["Average"] = field(default_factory=list)  # of DataComp's suite, for each alpha

    @property
    def metrics(self) -> dict[str, float | None]:
        """The metrics of the only dataset."""
        if len(self.scores) != 1:
            raise InputError(f"This result has {len(self.scores)} sets of metrics. Read them from its `scores`.")
        return self.scores[0].metrics


@public_function([*EVAL_OPTIONS, "precision"])
def eval(
    model: Model | None = None,
    data: Data = (),
    *,
    task: str | None = None,
    ema: bool = False,
    alpha: Annotated[Sequence[Share] | Share, ONE_OR_MORE] = (),
    allow_import: Names = (),
    data_dir: PathName | None = None,
    tasklist: PathName | None = None,
    output_dir: PathName | None = None,
    train_output_dir: PathName | None = None,
    use_model: str | None = None,
    on_result: "Callable[[Scores | Average], object] | None" = None,
    **options: object,
) -> EvalResult:
    """Measure zero-shot accuracy, retrieval or DataComp's suite. `evaluate` is the same function.

    Args:
        model: A run folder, a checkpoint, anything that `train` takes as `model`, or what `load` returned.
        data: A dataset with classes or captions, as a path or in memory, or a list of several to score one by one.
        task: "classification", "retrieval" or a recipe's task. By default it is detected from the data.
        ema: Use the EMA weights, which a run keeps with `ema_decay`.
        alpha: Score these WiSE-FT interpolations between a run's starting weights (0) and its trained weights (1).
        allow_import: The import paths that a stored model may import.
        data_dir: Run DataComp's suite on this folder, which its download_evalsets.py filled.
        tasklist: A tasklist.yml with the suite's tasks to run. By default, all of DataComp's.
        output_dir: The folder for the suite's eval_results.jsonl. By default, the run folder.
        train_output_dir: DataComp's name for a run folder, in place of `model`.
        use_model: An open_clip name and its weights with a space between, in place of `model`.
        on_result: Called with each dataset's scores, and each of the suite's averages, as soon as they are known.
        **options: The other flags of `clipmill eval`, such as `template`, `batch_size`, `precision` and `device`.
    """
    from clipmill.sources.snapshots import source_names, with_snapshots

    places = (train_output_dir, use_model, data_dir, tasklist, output_dir)
    suite = {name: str(value) for name, value in zip(SUITE_ARGUMENTS, places, strict=True) if value}
    choice = ModelChoice("", ema, None, allow_import)
    if model is not None:
        choice = choose_model(model, ema, allow_import, takes_alpha=not alpha)
    names = source_names(data)
    config = eval_config(
        choice.name, names, task, suite, options | {"val_data": with_snapshots(options.get("val_data"))}
    )
    folder = _output_dir(choice.name, suite) if data_dir else None

    from clipmill.run import evaluate as running

    result = EvalResult()

    def add_scores(line: RawOptions) -> None:
        result.scores.append(Scores(line["key"], line["dataset"], line["metrics"], choice.ema, line.get("alpha")))
        if on_result:
            on_result(result.scores[-1])

    def add_average(average: "Average") -> None:
        result.averages.append(average)
        if on_result:
            on_result(average)

    alphas = alpha if choice.alpha is None else choice.alpha
    weights = running.ChosenWeights(
        choice.ema, alphas if isinstance(alphas, Sequence) else [alphas], choice.allow_import
    )
    if folder is None:
        running.evaluate(config, weights, names, task, add_scores)
    else:
        pool = place_of(absolute(suite["data_dir"]))
        running.evaluate_suite(config, weights, suite.get("tasklist"), pool, folder, add_scores, add_average)
    return result


evaluate = eval  # for those who import it by name


def eval_config(
    model: str | None, data: Sequence[str], task: str | None, suite: Mapping[str, str], options: RawOptions
) -> TrainConfig:
    """Checks the arguments, and reads no data. `suite` has those of `SUITE_ARGUMENTS` that were given."""
    if task is not None and task not in TASKS:
        raise InputError(f"--task {task} is unknown.{did_you_mean(task, TASKS)} Give {' or '.join(TASKS)}.")
    config = with_absolute_paths(merge_layers(("", {**options, **_model_options(model, suite)})))
    own_data = [name for name in _SETS if getattr(config, name)]
    if data:
        own_data.insert(0, "data")
    if suite:
        changes = changed_among(config, ("template", "val_num_samples", *RECIPE_EVAL_OPTIONS))
        if task:
            changes.append("task")
        if others := own_data + changes:
            raise InputError(f"{flag_of(next(iter(suite)))} is for DataComp's suite, and {flag_of(others[0])} is not.")
        if "data_dir" not in suite:
            raise InputError("Give --data-dir: the folder that DataComp's download_evalsets.py filled.")
    elif not own_data:
        raise InputError(
            "Give --data, --imagenet-val, --imagenet-v2 or --val-data; or --data-dir for DataComp's suite."
        )
    return config


def _model_options(model: str | None, suite: Mapping[str, str]) -> dict[str, str]:
    if model and suite.keys() & {"use_model", "train_output_dir"}:
        raise InputError("Give MODEL, or else --train-output-dir or --use-model.")
    if "use_model" in suite:
        words = suite["use_model"].split(maxsplit=1)
        if len(words) < 2:
            raise InputError("--use-model takes a name and its weights in one pair of quotes: 'ViT-B-32 weights.pt'.")
        return {"model": words[0], "pretrained": words[1].strip()}
    if not (model or "train_output_dir" in suite):
        raise InputError("Give MODEL: a run folder, a checkpoint, or what `train --model` takes.")
    return {"model": model or absolute(suite["train_output_dir"])}


def _output_dir(model: str, suite: Mapping[str, str]) -> Place:
    given = suite.get("train_output_dir") or model
    folder = place_of(absolute(given)) if given else None
    is_run = folder is not None and (folder / "config.yaml").is_file()
    if folder and not is_run and "use_model" not in suite and (folder / "info.pkl").is_file():
        raise InputError(
            f"{folder} has no config.yaml, and info.pkl is never loaded, since a pickle can run code. "
            f"Name the model: --use-model 'ARCH {folder / 'checkpoints' / 'epoch_latest.pt'}'."
        )
    if "output_dir" in suite:
        return place_of(absolute(suite["output_dir"]))
    if folder and (is_run or "train_output_dir" in suite):
        return folder
    raise InputError("Give --output-dir for eval_results.jsonl: the model is not a run folder.")
