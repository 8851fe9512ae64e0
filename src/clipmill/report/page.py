"""The page that shows one run, or compares several. It has no scripts and asks for nothing outside itself."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from statistics import median
from typing import Any

from clipmill.config.train_config import TrainConfig
from clipmill.options.base import flag_of
from clipmill.report.charts import Curve, draw_chart, percentage, short_number
from clipmill.report.gallery import Card
from clipmill.report.history import WAITING, History
from clipmill.report.launches import Launch
from clipmill.report.markup import Content, Markup, tag
from clipmill.report.scores import AVERAGED, PREFIX, best_of, format_score, is_fraction
from clipmill.terminal import duration

REPORT = "report.html"
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_COLOURS = 8
_MOST_LAUNCHES = 30
_NOTHING = "\N{EN DASH}"
_TRAINING_CHARTS: dict[str, tuple[str, dict[str, Any]]] = {
    "loss": ("Loss", {"may_be_log": True}),
    "lr": ("Learning rate", {"from_zero": True}),
    "grad_norm": ("Gradient norm", {"may_be_log": True, "from_zero": True}),
    "samples_per_second": ("Samples a second", {"from_zero": True}),
    WAITING: ("Waiting for data", {"from_zero": True, "label": percentage}),
}
# These are charted only once they are above zero.
_COUNTS = {"skipped_steps": "Skipped steps so far", "damaged_samples": "Replaced samples so far"}
# And these once they take a share of the time that matters.
_SHARES = {"time/communication": "Waiting for other ranks", "time/saving": "Waiting for saves"}
_NOTABLE_SHARE = 0.02
_NEVER_CHARTED = ("samples_seen", "data_wait", "flops_per_second")


def draw_page(runs: Sequence[History]) -> str:
    page, title = _Page(runs), runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - clipmill"),
        tag("style", Markup(files("clipmill.report").joinpath("style.css").read_text())),
    )
    body = tag(
        "body",
        tag("header", tag("p", "clipmill report"), tag("h1", title)),
        page.overview(),
        page.training(),
        page.evaluation(),
        page.galleries(),
        page.launches(),
        page.skipped_samples(),
        page.options(),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


class _Page:
    """Each public method gives a section, or None if the runs have nothing for it."""

    def __init__(self, runs: Sequence[History]) -> None:
        self._runs = runs
        self._colours = {run.name: f"c{number % _COLOURS}" for number, run in enumerate(runs)}
        # Steps of different sizes are not comparable.
        self._by_samples = len({run.batch_size for run in runs} - {0}) > 1

    def overview(self) -> Content:
        return tag("div", map(self._summary, self._runs), class_="runs")

    def training(self) -> Content:
        keys = _union(run.series for run in self._runs)
        charts = [self._chart(title, [key], **style) for key, (title, style) in _TRAINING_CHARTS.items() if key in keys]
        for key in keys:
            if key in _COUNTS and any(run.last(key) for run in self._runs):
                charts.append(self._chart(_COUNTS[key], [key], from_zero=True))
            elif key in _SHARES and any(
                max(r.series[key].values) > _NOTABLE_SHARE for r in self._runs if key in r.series
            ):
                charts.append(self._chart(_SHARES[key], [key], from_zero=True, label=percentage))
            elif not key.startswith((PREFIX, "time/")) and key not in (*_TRAINING_CHARTS, *_COUNTS, *_NEVER_CHARTED):
                charts.append(self._chart(key.replace("_", " ").capitalize(), [key]))
        if not charts:
            return _section("Training", "No step has been logged yet.")
        restarts = " Upright lines are restarts." * any(len(run.launches) > 1 for run in self._runs)
        return _section(["Training", self._legend()], self._x_meaning() + restarts, tag("div", charts, class_="charts"))

    def evaluation(self) -> Content:
        names = _union(run.metric_names for run in self._runs)
        if not names:
            return None
        plain = _union([[name.removeprefix(AVERAGED) for name in names]])
        charts = (
            self._chart(name, [PREFIX + name, PREFIX + AVERAGED + name], label=self._label_for(name)) for name in plain
        )
        rows = ([name, *(_final_score(run, name) for run in self._runs)] for name in names)
        dashed = " Dashed curves are the average of the weights." * (len(plain) < len(names))
        return _section(
            ["Evaluation", self._legend()],
            self._x_meaning() + dashed,
            tag("div", charts, class_="charts"),
            _table(["Last score", *map(self._name, self._runs)], rows),
        )

    def galleries(self) -> Content:
        return [
            _section(
                [gallery.title, self._name(run) if len(self._runs) > 1 else None],
                gallery.explanation,
                tag("div", map(_card, gallery.cards), class_="cards wide" if gallery.is_wide else "cards"),
            )
            for run in self._runs
            if (gallery := run.gallery)
        ]

    def launches(self) -> Content:
        rows = [
            [self._name(run), *_launch_cells(launch, is_last=launch is run.launches[-1])]
            for run in self._runs
            for launch in run.launches[-_MOST_LAUNCHES:]
        ]
        cut = f"The last {_MOST_LAUNCHES} of each run." * any(len(r.launches) > _MOST_LAUNCHES for r in self._runs)
        headings = ["Run", "Began (UTC)", "Steps", "Took", "Ranks", "End"]
        return _section("Launches", cut, _table(headings, rows)) if rows else None

    def skipped_samples(self) -> Content:
        rows = [
            [self._name(run), fate, where, why]
            for run in self._runs
            for fate, skipped in (("replaced", run.replaced), ("left out", run.left_out))
            for where, why in skipped.examples
        ]
        explanation = "The first few. All are in each run's damaged.jsonl and rejected.jsonl."
        table = _table(["Run", "Fate", "Sample", "Reason"], rows)
        return _section("Skipped samples", explanation, table) if rows else None

    def options(self) -> Content:
        names = _union(run.options for run in self._runs)
        values = {name: [_option_text(run.options.get(name)) for run in self._runs] for name in names}
        if len(self._runs) > 1:
            title = "Options that differ"
            notable = [name for name in names if len(set(values[name])) > 1 and name != "name"]
        else:
            title = "Options that are not the defaults"
            notable = [name for name in names if values[name] != [_default_text(name)]]

        def table(chosen: Iterable[str]) -> Markup:
            rows = ([tag("code", flag_of(str(name))), *values[name]] for name in chosen)
            return _table(["Option", *map(self._name, self._runs)], rows)

        others = tag("details", tag("summary", "The other options"), table(n for n in names if n not in notable))
        return _section(title, "None." * (not notable), table(notable) if notable else None, others) if names else None

    def _summary(self, run: History) -> Markup:
        last = run.launches[-1] if run.launches else None
        figures = {"steps": f"{run.step:,}" + (f" of {last.total_steps:,}" if last else "")}
        if (seen := run.last("samples_seen")) is not None:
            figures["samples seen"] = short_number(seen)
        if (loss := run.last("loss")) is not None:
            figures["last loss"] = f"{loss:.4g}"
        chosen = str(run.options.get("best_metric")).removeprefix(PREFIX)
        for name in [chosen] if chosen in run.metric_names else run.metric_names[:1]:
            figures[name] = format_score(name, run.series[PREFIX + name].values[-1])
        if "samples_per_second" in run.series:
            figures["median samples/s"] = f"{median(run.series['samples_per_second'].values):,.1f}"
        if last:
            figures["restarts"] = f"{len(run.launches) - 1:,}"
        figures["skipped steps"] = f"{run.last('skipped_steps') or 0:,.0f}"
        figures["skipped samples"] = f"{run.replaced.count + run.left_out.count:,}"
        outcome = last and (last.outcome or "unfinished")
        badge = tag("span", outcome, class_="badge" + " bad" * (outcome == "failed")) if outcome else None
        return tag(
            "article",
            tag("h2", self._name(run), badge),
            tag("p", _option_text(run.options["description"])) if run.options.get("description") else None,
            tag("dl", (tag("div", tag("dt", name), tag("dd", text)) for name, text in figures.items())),
        )

    def _name(self, run: History) -> Markup:
        return tag("span", run.name, class_=f"name {self._colours[run.name]}")

    def _legend(self) -> Content:
        return map(self._name, self._runs) if len(self._runs) > 1 else None

    def _x_meaning(self) -> str:
        return "By samples seen, since the batch sizes differ." if self._by_samples else "By step."

    def _label_for(self, name: str) -> Callable[[float], str]:
        values = [v for run in self._runs if PREFIX + name in run.series for v in run.series[PREFIX + name].values]
        return percentage if is_fraction(name) and all(0 <= value <= 1 for value in values) else short_number

    def _chart(self, title: str, keys: Sequence[str], **style: Any) -> Markup:
        """A second key is drawn dashed."""
        curves, marks, last_x = [], [], 0
        for run in self._runs:
            colour, unit = self._colours[run.name], run.batch_size if self._by_samples else 1
            last_x = max(last_x, run.step * unit)
            marks += [(launch.first_step * unit, colour) for launch in run.launches[1:]]
            for number, key in enumerate(keys):
                if series := run.series.get(key):
                    xs = [step * unit for step in series.steps] if unit != 1 else series.steps
                    curves.append(Curve(run.name + ", averaged" * number, colour, xs, series.values, bool(number)))
        return draw_chart(title, curves, last_x=last_x, marks=marks, **style)


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def _section(title: Content, explanation: str, *contents: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p", explanation) if explanation else None, contents)


def _table(headings: Iterable[Content], rows: Iterable[Iterable[Content]]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", heading) for heading in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="table")


def _final_score(run: History, name: str) -> Content:
    series = run.series.get(PREFIX + name)
    if series is None:
        return _NOTHING
    best, last = best_of(name, zip(series.steps, series.values, strict=True)), series.values[-1]
    if best is None or best[1] == last:
        return format_score(name, last)
    return [format_score(name, last), tag("small", f"best {format_score(name, best[1])} at step {best[0]:,}")]


def _card(card: Card) -> Markup:
    lines = (
        tag(
            "li",
            None if line.colour is None else tag("i", style=f"background: #{line.colour:06x}"),
            tag("span", line.text, dir="auto"),
            None if line.score is None else tag("small", f"{line.score:.2f}"),
            class_="right" if line.is_right else None,
        )
        for line in card.lines
    )
    picture = tag("img", src=f"data:image/jpeg;base64,{base64.b64encode(card.jpeg).decode()}", alt="")
    return tag("figure", picture, tag("ol", lines), tag("p", card.note) if card.note else None, class_="card")


def _launch_cells(launch: Launch, *, is_last: bool) -> Iterator[str]:
    yield launch.began[:19].replace("T", " ")
    yield (
        f"from {launch.first_step:,}" if launch.last_step is None else f"{launch.first_step:,} to {launch.last_step:,}"
    )
    yield _NOTHING if launch.seconds is None else duration(launch.seconds)
    yield f"{launch.ranks:,} on {launch.device}"
    yield ": ".join(filter(None, (launch.outcome, launch.reason))) or ("running, or killed" if is_last else "killed")


def _option_text(value: Any) -> str:
    """The same for a value and for what `config.yaml` gives back of it, where every scalar is text."""
    if isinstance(value, dict):
        return " ".join(f"{key}={_option_text(each)}" for key, each in value.items() if each is not None)
    if isinstance(value, list | tuple):
        return ", ".join(map(_option_text, value)) or _NOTHING
    return _NOTHING if value in (None, "") else str(value).lower() if isinstance(value, bool) else str(value)


def _default_text(name: str) -> str | None:
    field = TrainConfig.model_fields.get(name)
    if field is None:
        return None
    default = field.get_default(call_default_factory=True)
    return _option_text(default.model_dump() if hasattr(default, "model_dump") else default)
