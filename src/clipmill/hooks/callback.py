"""The caller's function, which sees each step and evaluation and may stop the run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from clipmill.contracts import Hook, StepReport, TrainState
from clipmill.distributed import World
from clipmill.errors import ClipmillError, first_line
from clipmill.hooks.loggers import Metric

_REASON = "the callback asked for it"


@dataclass(frozen=True)
class TrainEvent:
    """What the callback of `train` is given."""

    kind: Literal["step", "evaluation"]
    step: int  # the number of steps that are done
    total_steps: int
    metrics: dict[str, float]  # named as in metrics.jsonl: `loss` and `lr` for a step, `eval/...` for an evaluation


Callback = Callable[[TrainEvent], bool | None]


class CallbackHook(Hook):
    """Reports steps. It comes before the hooks that log and save, so that they know of a stop.

    The ranks agree in a message of their own, because a vote is cast before the callback has seen the step.
    """

    def __init__(self, callback: Callback | None, total_steps: int, world: World) -> None:
        self._callback = callback  # None on a rank that was given none
        self._total_steps = total_steps
        self._world = world
        self._is_asked_to_stop = False
        self._failure: ClipmillError | None = None
        self.has_news = False  # the ranks have yet to agree on the last event

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        values = {name: value for name, value in report.values.items() if name != "skipped_in_a_row"}
        self._tell(TrainEvent("step", state.step, self._total_steps, values | {"lr": report.lr}))
        self.agree(report)

    def note_evaluation(self, step: int, scores: Mapping[str, Metric]) -> None:
        numbers = {name: score for name, score in scores.items() if isinstance(score, float | int)}
        self._tell(TrainEvent("evaluation", step, self._total_steps, numbers))

    def agree(self, report: StepReport) -> None:
        """Every rank calls this. An error is raised only once the work is saved."""
        self.has_news = False
        stops, failures = self._world.sum_on_host([self._is_asked_to_stop, self._failure is not None])
        if failures:
            first = next(filter(None, self._world.gather(self._failure)))
            report.error = report.error or self._failure or first
        elif stops and not report.is_final:
            report.stop_reason = report.stop_reason or _REASON

    def _tell(self, event: TrainEvent) -> None:
        self.has_news = True
        if self._callback is None or self._failure:
            return
        try:
            self._is_asked_to_stop |= _is_true(self._callback(event))
        except Exception as error:
            kind = type(error).__name__
            self._failure = ClipmillError(f"The callback failed at step {event.step} with {kind}: {first_line(error)}")
            self._failure.__cause__ = error


def _is_true(answer: object) -> bool:
    """Also NumPy's and torch's. A lambda returns what it last did, such as `file.write(...)`, and means no stop."""
    return (answer.tolist() if hasattr(answer, "tolist") else answer) is True


@dataclass(frozen=True)
class StopAfterEvaluation(Hook):
    """Evaluation comes after saving, so a stop that its scores lead to needs a save of its own."""

    activity = "saving"

    callback: CallbackHook
    save: Callable[[TrainState], None]

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        if self.callback.has_news:
            self.callback.agree(report)
            if report.ends_launch:
                self.save(state)
