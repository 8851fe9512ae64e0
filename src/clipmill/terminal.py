"""Logs and progress on standard error: a live bar on a terminal or in a notebook, plain lines elsewhere."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from clipmill.distributed_env import rank_from_env
from clipmill.notebook import NotebookBar, is_in_notebook

T = TypeVar("T")
log = logging.getLogger("clipmill")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_PLAIN_LINES = 10


def printable(text: str) -> str:
    """Escape what a terminal would obey or choke on; names and captions come from the web."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole_seconds:02}"


def is_first_process() -> bool:
    return (place := rank_from_env()) is None or place.rank == 0


class LineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        label = "warning: " if record.levelno == logging.WARNING else ""
        stamp = f"{record.asctime} " if self.usesTime() else ""
        return stamp + label + printable(record.message)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up for each line, because a live bar swaps `sys.stderr` to keep lines above itself.
        if is_first_process():
            with suppress(OSError):  # Ctrl-C also ends a `tee`, just when the run has to save
                print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def muted(logger: logging.Logger) -> Iterator[None]:
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def without_repeats(logger: logging.Logger) -> Iterator[None]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(said)
        said.add(record.getMessage())
        return len(said) > count

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def show_logs() -> None:
    """Send the first process's log to standard error, unless the caller has given it a handler."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.handlers:
        handler = _StandardError()
        handler.setFormatter(LineFormatter())
        log.addHandler(handler)
        log.propagate = False


@contextmanager
def progress(
    label: str, total: int | None, done: int = 0, *, plain_lines: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of newly finished units."""
    is_shown = is_first_process() and log.isEnabledFor(logging.INFO)
    if is_shown and is_in_notebook():
        output = NotebookBar(label, total, done)
        update = _at_most_every(0.2, output.draw)

        def advance_output(units: int) -> None:
            output.done += units
            update()

        try:
            yield advance_output
        finally:
            output.draw(is_over=True)
        return

    if is_shown and sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (bars.TextColumn(label, markup=False), bars.BarColumn(), bars.MofNCompleteColumn())
        with bars.Progress(
            *columns,
            bars.TimeRemainingColumn(),
            "left",
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            auto_refresh=False,  # a drawing thread could hold a lock while loader workers fork
            redirect_stdout=False,
            speed_estimate_period=300,
        ) as bar:
            task = bar.add_task(label, total=total, completed=done)
            redraw = _at_most_every(0.2, bar.refresh)

            def advance_bar(units: int) -> None:
                bar.advance(task, units)
                redraw()

            yield advance_bar
        return

    of_total = "" if total is None else f" of {total:,}"
    write_line = _at_most_every(_SECONDS_BETWEEN_PLAIN_LINES, lambda: log.info(f"{label}: {done:,}{of_total}"))

    def advance_count(units: int) -> None:
        nonlocal done
        done += units
        if plain_lines:
            write_line()

    yield advance_count


def track(items: Iterable[T], label: str, total: int | None, done: int = 0) -> Iterator[T]:
    """Yield the items, and show progress with one unit for each."""
    with progress(label, total, done) as advance:
        for item in items:
            yield item
            advance(1)


def _at_most_every(seconds: float, action: Callable[[], None]) -> Callable[[], None]:
    last = time.monotonic()

    def throttled() -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            action()

    return throttled
