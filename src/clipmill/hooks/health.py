"""Noticing a run that has diverged, or that does not learn."""

from collections.abc import Callable

from clipmill.contracts import Hook, StepReport, TrainState
from clipmill.errors import ClipmillError
from clipmill.terminal import log

_NEAR_CHANCE = 0.02


class HealthHook(Hook):
    """Looks only at log lines, where the wait for the device is paid anyway. Skipped steps harm nothing until then."""

    def __init__(self, every: int, max_skipped: int, chance_loss: Callable[[int], float], total_steps: int) -> None:
        """`chance_loss` is by the zero-based step."""
        self._every = every
        self._max_skipped = max_skipped
        self._chance_loss = chance_loss
        self._patience = max(10, min(200, total_steps // 2))
        self._at_chance_since: int | None = None
        self._warned = False
        self._skipped = 0

    def after_step(self, state: TrainState, report: StepReport, votes: int) -> None:
        if state.step % self._every and not report.ends_launch:
            return
        in_a_row, skipped = int(report.values["skipped_in_a_row"]), int(report.values["skipped_steps"])
        if in_a_row >= (min(2, state.step) if report.is_final else self._max_skipped):
            raise ClipmillError(
                f"The loss or its gradient was not finite in the last {in_a_row} step(s), up to step "
                f"{state.step}. Those steps were skipped, and earlier checkpoints are intact. Try a lower "
                "learning rate (--lr), a longer --warmup, --grad-clip-norm or another --precision."
            )
        if skipped > self._skipped:
            self._skipped = skipped
            log.warning(f"{skipped:,} step(s) so far were skipped, because the loss or its gradient was not finite.")
        self._watch_for_chance(state.step, report.values["loss"])

    def _watch_for_chance(self, step: int, loss: float) -> None:
        chance = self._chance_loss(step - 1)
        if loss and abs(loss - chance) > _NEAR_CHANCE * chance:
            self._at_chance_since = None
            return
        self._at_chance_since = self._at_chance_since or step
        if step - self._at_chance_since >= self._patience and not self._warned:
            self._warned = True
            if not loss:
                log.warning(
                    f"The loss has been exactly zero since step {self._at_chance_since}, as if nothing in the batches "
                    "counted. Check the labels, and any limits or thresholds that choose among them."
                )
                return
            log.warning(
                f"The loss has stayed at chance ({chance:.3f}; ln(batch size) for CLIP's loss) since "
                f"step {self._at_chance_since}, so the model is not learning. Check the learning rate (--lr), "
                "--warmup and the captions."
            )
