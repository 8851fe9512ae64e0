"""Where metrics go: `metrics.jsonl`, TensorBoard and wandb."""

import importlib.util
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from clipmill.errors import InputError, first_line
from clipmill.hooks.logger_thread import LoggerThread
from clipmill.hooks.wandb_id import wandb_id
from clipmill.options.common import CommonOptions
from clipmill.options.outputs import LoggerOptions
from clipmill.report.gallery import Card, Gallery
from clipmill.storage.journal import Journal

_PICTURE_SIZE = (224, 224)


@dataclass(frozen=True)
class Histogram:
    counts: list[int]
    edges: list[float]  # one more than the counts
    lowest: float
    highest: float
    sum: float
    sum_of_squares: float


# Numbers go everywhere. A `Histogram` or a `Gallery` goes only to TensorBoard and wandb.
Metric = float | Histogram | Gallery | None
LogMetrics = Callable[[int, Mapping[str, Metric]], None]


def check_loggers(config: LoggerOptions) -> None:
    if "wandb" in config.report_to and importlib.util.find_spec("wandb") is None:
        raise InputError("--report-to wandb needs the wandb package. Install clipmill with the [wandb] extra.")
    if config.histogram_every_steps and not config.report_to:
        raise InputError("--histogram-every-steps needs a logger. Pass --report-to tensorboard or wandb.")


@contextmanager
def open_loggers(journal: Journal, config: CommonOptions, folder: Path, step: int) -> Iterator[LogMetrics]:
    """Yield a function that writes one step's values everywhere, with files in `folder`. It starts after `step`."""
    with ExitStack() as stack:
        destinations: list[LogMetrics] = [partial(_append_numbers, journal)]
        if "tensorboard" in config.report_to:
            destinations.append(stack.enter_context(LoggerThread(_TensorBoard(folder, step))))
        if "wandb" in config.report_to:
            destinations.append(stack.enter_context(LoggerThread(_Wandb(config, folder, step))))
        yield partial(_record_everywhere, destinations)


def _record_everywhere(destinations: list[LogMetrics], step: int, values: Mapping[str, Metric]) -> None:
    for record in destinations:
        record(step, dict(values))  # a copy, since other threads read it later


def _append_numbers(journal: Journal, step: int, values: Mapping[str, Metric]) -> None:
    if numbers := {name: value for name, value in values.items() if not isinstance(value, Histogram | Gallery)}:
        journal.append(step, numbers)


def _picture(card: Card) -> Image.Image:
    """All in one size, as wandb wants them."""
    return ImageOps.pad(Image.open(io.BytesIO(card.jpeg)).convert("RGB"), _PICTURE_SIZE, color="white")


def _texts(card: Card) -> list[str]:
    """Each on one line."""
    return [" ".join(text.split()) for text in (*(line.text for line in card.lines), card.note) if text]


def _charted(values: Mapping[str, Metric]) -> dict[str, Metric]:
    return {name if "/" in name else f"train/{name}": value for name, value in values.items() if value is not None}


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder / "tensorboard"
        self._first_step = first_step

    def open(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(self._folder, purge_step=self._first_step + 1, flush_secs=10)

    def record(self, step: int, values: Mapping[str, Metric]) -> None:
        writer = self._writer
        for name, value in _charted(values).items():
            if isinstance(value, Histogram):
                moments = value.lowest, value.highest, sum(value.counts), value.sum, value.sum_of_squares
                writer.add_histogram_raw(name, *moments, value.edges[1:], value.counts, step)
            elif isinstance(value, Gallery):
                for number, card in enumerate(value.cards, start=1):
                    writer.add_image(f"{name}/{number:02}", np.array(_picture(card)), step, dataformats="HWC")
                    # TensorBoard reads Markdown, in which only an indented block stays as it is.
                    writer.add_text(f"{name}/{number:02}", "".join(f"    {text}\n" for text in _texts(card)), step)
            else:
                writer.add_scalar(name, value, step)

    def close(self, has_failed: bool) -> None:
        self._writer.close()

    def abandon(self) -> None:
        """Its thread is a daemon."""


class _Wandb:
    name = "wandb"

    def __init__(self, config: CommonOptions, folder: Path, first_step: int) -> None:
        self._config = config
        self._folder = folder
        self._first_step = first_step

    def open(self) -> None:
        import wandb

        config = self._config
        try:
            self._run = wandb.init(
                project=config.wandb_project_name,
                name=config.name,
                id=wandb_id(self._folder),
                resume="allow",
                notes=config.wandb_notes or config.description,
                dir=self._folder,
                config=config.model_dump(mode="json"),
            )
        except wandb.errors.UsageError as error:  # no API key, for example
            if self._first_step:
                raise
            raise InputError(f"wandb did not start: {first_line(error)} Log in, or set WANDB_MODE=offline.") from None
        # wandb's own step cannot go back, and ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def record(self, step: int, values: Mapping[str, Metric]) -> None:
        import wandb

        shown: dict[str, object] = {"step": step}
        for name, value in _charted(values).items():
            if isinstance(value, Gallery):
                shown[name] = [wandb.Image(_picture(card), caption=" | ".join(_texts(card))) for card in value.cards]
            elif isinstance(value, Histogram):
                shown[name] = wandb.Histogram(np_histogram=(np.array(value.counts), np.array(value.edges)))
            else:
                shown[name] = value
        self._run.log(shown)

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))

    def abandon(self) -> None:
        import wandb

        wandb.teardown(exit_code=1)  # or wandb does this at exit, where it waits for its server without a limit
