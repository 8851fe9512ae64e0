from dataclasses import dataclass
from pathlib import Path

from clipmill.api.train import plain_options
from clipmill.config.arguments import PathName, path_text
from clipmill.config.layers import merge_layers
from clipmill.errors import InputError
from clipmill.options.paths import absolute
from clipmill.registry import DEFAULT_RECIPE
from clipmill.storage.urls import is_url
from clipmill.terminal import show_logs


@dataclass(frozen=True)
class DemoResult:
    """How the demo's model scored while it trained."""

    folder: Path  # the run folder
    headline: str  # what the scores measure
    metric: str
    scores: dict[int, float]  # by step
    chance: float | None  # the score of guessing
    examples: list[str]  # lines about the trained model


def demo(folder: PathName | None = None, **options: object) -> DemoResult:
    """Generate a small dataset, train on it and evaluate.

    Args:
        folder: The run folder, on disk. By default `logs/demo`, or `logs/demo-R` for the recipe R.
        **options: `recipe` chooses the demo. The other options of `train` override the demo's own.
    """
    show_logs()
    typed = merge_layers(("", plain_options(options)))
    named = path_text(folder or ("logs/demo" if typed.recipe == DEFAULT_RECIPE else f"logs/demo-{typed.recipe}"))
    if is_url(named):
        raise InputError(f"-o {named}: the demo generates its data in that folder. Give one on disk.")

    from clipmill.run.demo_run import run_demo

    path = Path(absolute(named))
    chosen, scores, examples = run_demo(typed, path)
    return DemoResult(path, chosen.headline, chosen.metric, scores, chosen.chance, examples)
