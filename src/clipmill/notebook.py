"""Output in Jupyter, as plain HTML that needs no widgets."""

import html
import sys
import time
from typing import Any

_BAR = (
    '<div style="font-family: monospace">{label} <progress {fill} style="width: 20em; vertical-align: middle">'
    "</progress> {count}</div>"
)


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def framed(page: str) -> str:
    """A whole page, whose styles and scripts stay out of the notebook's."""
    style = "width: 100%; height: 720px; border: 0; resize: vertical"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


class NotebookBar:
    """One output of a cell, which appears when it is first drawn and is then updated in place."""

    def __init__(self, label: str, total: int | None, done: int) -> None:
        self.done = done
        self._label, self._total, self._first, self._began = label, total, done, time.monotonic()
        self._output: Any = None  # IPython's handle

    def draw(self, *, is_over: bool = False) -> None:
        """Work that was over before its bar appeared gets none."""
        done, total = self.done, self._total
        count = f"{done:,}" if total is None else f"{done:,}/{total:,}"
        if total and done > self._first and not is_over:
            pace = (time.monotonic() - self._began) / (done - self._first)
            minutes, seconds = divmod(round((total - done) * pace), 60)
            count += f", {minutes}:{seconds:02} left"
        fill = f'value="{done}" max="{total or done}"' if total or is_over else ""
        bar = _BAR.format(label=html.escape(self._label), fill=fill, count=count)
        shown = {"text/html": bar, "text/plain": f"{self._label} {count}"}
        if self._output:
            self._output.update(shown, raw=True)
        elif not is_over:
            self._output = sys.modules["IPython.display"].display(shown, raw=True, display_id=True)
