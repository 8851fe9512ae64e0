"""The geometry of line charts. `templates/chart.html` draws them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

_MOST_POINTS = 300
_MOST_DOTS = 40
# Values that span more than this ratio get a logarithmic axis, where the chart allows one.
_WIDEST_LINEAR_RATIO = 30


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str  # a class of the style sheet
    xs: Sequence[float]
    ys: Sequence[float]
    is_dashed: bool = False

    @property
    def stride(self) -> int:
        """How many values each drawn point stands for."""
        return math.ceil(len(self.xs) / _MOST_POINTS)

    @property
    def dots(self) -> list[tuple[float, float]]:
        return list(zip(self.xs, self.ys, strict=True)) if len(self.xs) <= _MOST_DOTS else []


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    @classmethod
    def linear(cls, low: float, high: float, *, least_gap: float = 0, widens: bool = True) -> Self:
        if high - low <= 1e-9 * abs(high):
            low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
        rough = max((high - low) / 5, least_gap)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
        first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
        ticks = [number * gap for number in range(first, max(last, first + 1) + 1)]
        return cls(ticks[0], ticks[-1], ticks) if widens else cls(low, high, [t for t in ticks if low <= t <= high])

    @classmethod
    def logarithmic(cls, low: float, high: float) -> Self:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        return cls(first, last, [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 5))], True)

    def share(self, value: float) -> float:
        return ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)


def short_number(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.4g}{suffix}"
    if value and not 1e-2 <= abs(value) < 1e15:
        mantissa, power = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(power)}"
    return f"{value:.4g}"


def percentage(share: float) -> str:
    return f"{100 * share:.4g}%"


@dataclass(frozen=True)
class Style:
    label: Callable[[float], str] = short_number
    from_zero: bool = False
    may_be_log: bool = False


class Chart:
    SIDE = 1000  # of the curves' own square

    def __init__(
        self, title: str, curves: list[Curve], style: Style, last_x: float, restarts: list[tuple[float, str]]
    ) -> None:
        """Each of the `restarts` is an upright line, given by its place and colour."""
        self.title = title
        self.curves = curves
        self.label = style.label
        low, high = min(min(curve.ys) for curve in curves), max(max(curve.ys) for curve in curves)
        if style.may_be_log and 0 < low < high / _WIDEST_LINEAR_RATIO:
            self.y = _Axis.logarithmic(low, high)
        else:
            self.y = _Axis.linear(min(0, low) if style.from_zero else low, high)
        self.x = _Axis.linear(0, max(1, last_x), least_gap=1, widens=False)
        self.restarts = dict.fromkeys((f"{self.x.share(x):.1%}", colour) for x, colour in restarts if x <= self.x.high)

    def across(self, x: float) -> str:
        return f"{self.x.share(x):.2%}"

    def down(self, y: float) -> str:
        return f"{1 - self.y.share(y):.2%}"

    def line(self, curve: Curve) -> str:
        """A long curve is drawn as the means of its stretches."""
        return " ".join(self._points(curve, fmean))

    def band(self, curve: Curve) -> str:
        """From the least to the most of each stretch, so that spikes show."""
        return " ".join(self._points(curve, max) + self._points(curve, min)[::-1])

    def _points(self, curve: Curve, summary: Callable[[Sequence[float]], float]) -> list[str]:
        points = []
        for start in range(0, len(curve.xs), curve.stride):
            stretch = slice(start, start + curve.stride)
            x, y = self.x.share(fmean(curve.xs[stretch])), self.y.share(summary(curve.ys[stretch]))
            points.append(f"{self.SIDE * x:.0f},{self.SIDE * (1 - y):.0f}")
        return points
