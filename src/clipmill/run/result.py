"""What `train` returns."""

from dataclasses import dataclass, field, replace

from clipmill.checkpoint.store import BEST
from clipmill.contracts import Json
from clipmill.run.workspace import Workspace
from clipmill.storage.urls import Place


@dataclass(frozen=True)
class RunResult:
    """A run as a call of `train` left it."""

    folder: Place  # a `Path`, unless the run is in a bucket
    step: int
    total_steps: int
    checkpoint: Place | None  # the newest. None if the launch was to stop at step 0
    best_checkpoint: Place | None = None  # the one that `best_metric` kept, if that option was given
    best_step: int | None = None
    history: list[Json] = field(default_factory=list, repr=False, compare=False)  # the lines of metrics.jsonl

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps

    @property
    def metrics(self) -> dict[str, float | None]:
        """The latest value of each metric, such as `loss` and `eval/val_loss`."""
        return {name: value for line in self.history for name, value in line.items() if name != "step"}


def with_metrics(result: RunResult, workspace: Workspace, best_metric: str | None) -> RunResult:
    store = workspace.stores[0]
    best = store.folder / BEST if best_metric and (store.folder / BEST).is_file() else None
    history = list(workspace.metrics.entries())
    return replace(result, best_checkpoint=best, best_step=store.best_step() if best else None, history=history)
