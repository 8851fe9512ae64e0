"""The page that shows one run, or compares several. It has no scripts and asks for nothing outside itself."""

import base64
import re
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median

import jinja2
from pydantic import BaseModel

from clipmill.config.train_config import TrainConfig
from clipmill.options.base import flag_of
from clipmill.report.charts import Chart, Curve, Style, percentage, short_number
from clipmill.report.history import WAITING, History
from clipmill.scores import AVERAGED, PREFIX, best_of, format_score, is_fraction
from clipmill.terminal import duration

REPORT = "report.html"
_COLOURS = 8
_NOTHING = "\N{EN DASH}"
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SHARE = Style(percentage, from_zero=True)
_TRAINING_CHARTS = {
    "loss": ("Loss", Style(may_be_log=True)),
    "lr": ("Learning rate", Style(from_zero=True)),
    "grad_norm": ("Gradient norm", Style(may_be_log=True, from_zero=True)),
    "samples_per_second": ("Samples per second", Style(from_zero=True)),
    WAITING: ("Waiting for data", _SHARE),
}
# These are charted only once they are above zero.
_COUNTS = {"skipped_steps": "Skipped steps so far", "damaged_samples": "Replaced samples so far"}
# And these once they take a share of the time that matters.
_SHARES = {"time/communication": "Waiting for other ranks", "time/saving": "Waiting for checkpoint saves"}
_NOTABLE_SHARE = 0.02
_NEVER_CHARTED = ("samples_seen", "data_wait", "flops_per_second")


def draw_page(runs: Sequence[History]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("clipmill.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        base64=lambda data: base64.b64encode(data).decode(),
        count="{:,.0f}".format,
        duration=duration,
        option_text=_option_text,
        short_number=short_number,
    )
    return _UNPRINTABLE.sub("\ufffd", templates.get_template("page.html").render(runs=runs, page=_Page(runs)))


class _Page:
    """The numbers and texts that `templates/page.html` lays out."""

    def __init__(self, runs: Sequence[History]) -> None:
        self._runs = runs
        self.colours = {run.name: f"c{number % _COLOURS}" for number, run in enumerate(runs)}
        self.metrics = _union(run.metric_names for run in runs)
        # Steps of different sizes are not comparable.
        self.by_samples = len({size for run in runs for size in run.batch_sizes} - {0}) > 1

    def figures(self, run: History) -> dict[str, str]:
        figures = {"steps": f"{run.step:,} of {run.launches[-1].total_steps:,}" if run.launches else f"{run.step:,}"}
        if run.course and len(run.course.phases) > 1:
            figures["phase"] = f"{run.course.number_at(run.step) + 1} of {len(run.course.phases)}"
        if (seen := run.last("samples_seen")) is not None:
            figures["samples seen"] = short_number(seen)
        if (loss := run.last("loss")) is not None:
            figures["last loss"] = f"{loss:.4g}"
        chosen = str(run.options.get("best_metric")).removeprefix(PREFIX)
        for name in [chosen] if chosen in run.metric_names else run.metric_names[:1]:
            figures[name] = format_score(name, run.series[PREFIX + name].values[-1])
        if "samples_per_second" in run.series:
            figures["median samples/s"] = f"{median(run.series['samples_per_second'].values):,.1f}"
        if run.launches:
            figures["restarts"] = f"{len(run.launches) - 1:,}"
        figures["skipped steps"] = f"{run.last('skipped_steps') or 0:,.0f}"
        figures["skipped samples"] = f"{run.skipped.count:,}"
        return figures

    def training_charts(self) -> list[Chart]:
        keys = _union(run.series for run in self._runs)
        charts = [self._chart(title, key, style) for key, (title, style) in _TRAINING_CHARTS.items() if key in keys]
        for key in keys:
            if key in _COUNTS and any(run.last(key) for run in self._runs):
                charts.append(self._chart(_COUNTS[key], key, Style(from_zero=True)))
            elif key in _SHARES and max(self._values(key)) > _NOTABLE_SHARE:
                charts.append(self._chart(_SHARES[key], key, _SHARE))
            elif not key.startswith((PREFIX, "time/")) and key not in (*_TRAINING_CHARTS, *_COUNTS, *_NEVER_CHARTED):
                charts.append(self._chart(key.replace("_", " ").capitalize(), key, Style()))
        return charts

    def evaluation_charts(self) -> list[Chart]:
        charts = []
        for name in dict.fromkeys(name.removeprefix(AVERAGED) for name in self.metrics):
            is_share = is_fraction(name) and all(0 <= value <= 1 for value in self._values(PREFIX + name))
            style = Style(percentage if is_share else short_number)
            charts.append(self._chart(name, PREFIX + name, style, averaged_key=PREFIX + AVERAGED + name))
        return charts

    def last_and_best(self, run: History, metric: str) -> tuple[str, str]:
        """The second is empty if the last score is the best."""
        series = run.series.get(PREFIX + metric)
        if series is None:
            return _NOTHING, ""
        best, last = best_of(metric, zip(series.steps, series.values, strict=True)), series.values[-1]
        if best is None or best[1] == last:
            return format_score(metric, last), ""
        return format_score(metric, last), f"best {format_score(metric, best[1])} at step {best[0]:,}"

    def options(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Each run's value by flag: first where runs differ, or one run differs from the default, and then the rest."""
        notable, others = {}, {}
        for name in _union(run.options for run in self._runs):
            values = [_option_text(run.options.get(name)) for run in self._runs]
            differs = values != [_default_text(name)] if len(values) == 1 else len(set(values)) > 1 and name != "name"
            if differs:
                notable[flag_of(str(name))] = values
            else:
                others[flag_of(str(name))] = values
        return notable, others

    def _values(self, key: str) -> list[float]:
        return [value for run in self._runs if key in run.series for value in run.series[key].values]

    def _places(self, run: History, steps: list[int]) -> Sequence[float]:
        return run.samples_at(steps) if self.by_samples else steps

    def _chart(self, title: str, key: str, style: Style, averaged_key: str | None = None) -> Chart:
        curves, restarts, last_x = [], [], 0.0
        for run in self._runs:
            colour, places = self.colours[run.name], partial(self._places, run)
            last_x = max(last_x, *places([run.step]))
            marks = [*(launch.first_step for launch in run.launches[1:]), *(s for s in run.changes if s <= run.step)]
            restarts += [(x, colour) for x in places(marks)]
            for name, label in ((key, run.name), (averaged_key, f"{run.name}, averaged")):
                if name in run.series:
                    xs = places(run.series[name].steps)
                    curves.append(Curve(label, colour, xs, run.series[name].values, is_dashed=name == averaged_key))
        return Chart(title, curves, style, last_x, restarts)


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def _option_text(value: object) -> str:
    """The same for a value and for what `config.yaml` gives back of it, where every scalar is text."""
    if isinstance(value, dict):
        return " ".join(f"{key}={_option_text(each)}" for key, each in value.items() if each is not None)
    if isinstance(value, list | tuple):
        return ", ".join(map(_option_text, value)) or _NOTHING
    if isinstance(value, bool):
        return str(value).lower()
    return _NOTHING if value in (None, "") else str(value)


def _default_text(name: str) -> str | None:
    field = TrainConfig.model_fields.get(name)
    if field is None:
        return None
    default = field.get_default(call_default_factory=True)
    return _option_text(default.model_dump() if isinstance(default, BaseModel) else default)
