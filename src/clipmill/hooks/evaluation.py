"""Evaluation during a run: at step 0, on each task's cadence and at the end of each phase."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from clipmill.contracts import Evaluator, Hook, StepReport, TrainState
from clipmill.distributed import World
from clipmill.errors import ClipmillError
from clipmill.hooks.loggers import LogMetrics
from clipmill.schedules import Cadence
from clipmill.scores import AVERAGED, PREFIX, best_of, format_score
from clipmill.terminal import log


@dataclass
class BestSoFar:
    """Has a checkpoint kept whenever `metric` improves."""

    metric: str
    record: tuple[int, float] | None  # the step and score of the checkpoint that is kept now
    counts_step_0: bool  # random weights are not worth a checkpoint
    keep: Callable[[TrainState], None]
    world: World

    def consider(self, state: TrainState, scores: Mapping[str, float]) -> None:
        if self.metric not in scores or (state.step == 0 and not self.counts_step_0):
            return
        score = self.world.on_main(lambda: scores[self.metric])  # ranks must agree to the last bit
        best = best_of(self.metric, [*filter(None, [self.record]), (state.step, score)])
        if best != self.record:
            self.record = best
            log.info(f"step {state.step} has the best {self.metric} so far")
            self.keep(state)


@dataclass(frozen=True)
class EvaluationHook(Hook):
    """Runs after saving, so that a slow or failed evaluation costs little training. A resumed run makes it up."""

    activity = "evaluation"

    tasks: Sequence[tuple[Evaluator, Cadence]]
    whole_model: Callable[[Mapping[str, Tensor]], nn.Module]  # with these weights in place of its own
    record: LogMetrics
    last_step: int  # of the phase
    last_evaluated_step: int | None
    best: BestSoFar | None
    world: World
    save: Callable[[TrainState], None]  # before a failed or interrupted evaluation ends the launch
    afterwards: Callable[[], None] = lambda: None

    def start(self, state: TrainState) -> None:
        if state.step != self.last_evaluated_step:
            self._evaluate_if_due(state)

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        # A job that was told to stop may have only seconds left.
        if report.error is None and (report.stop_reason is None or report.is_final):
            try:
                self._evaluate_if_due(state)
            except ClipmillError as error:
                if self.world.all_raised(error):
                    self.save(state)
                raise

    def _evaluate_if_due(self, state: TrainState) -> None:
        is_an_end = state.step in (0, self.last_step)
        due = [evaluator for evaluator, cadence in self.tasks if is_an_end or cadence.is_due(state.step)]
        if not due:
            return
        scores = self._scores(due, {}, state.step)
        if state.ema:
            averaged = self._scores(due, state.ema.weights, state.step) if state.step else scores
            scores = scores | {AVERAGED + name: score for name, score in averaged.items()}
        self.record(state.step, {PREFIX + name: score for name, score in scores.items()})
        shown = (f"{name} {format_score(name, score)}" for name, score in scores.items())
        log.info(f"evaluation at step {state.step}:  " + "  ".join(shown))
        if self.best:
            self.best.consider(state, scores)
        self.afterwards()

    def _scores(self, evaluators: Sequence[Evaluator], weights: Mapping[str, Tensor], step: int) -> dict[str, float]:
        with self.world.timed(f"evaluating step {step:,}"):
            model = self.whole_model(weights)
            return {name: score for evaluate in evaluators for name, score in evaluate(model).items()}
