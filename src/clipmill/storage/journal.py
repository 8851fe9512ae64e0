"""JSON Lines files: of what happened at each step, and of what was left out."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from clipmill.errors import Problem
from clipmill.storage.files import open_stream, publish
from clipmill.storage.urls import Place

METRICS = "metrics.jsonl"
PARENT_METRICS = "parent_metrics.jsonl"
DAMAGED = "damaged.jsonl"
REJECTED = "rejected.jsonl"


@dataclass(frozen=True)
class Journal:
    path: Place  # in a bucket it can only be read

    def append(self, step: int, *entries: Mapping[str, object]) -> None:
        with open(str(self.path), "a") as file:
            file.writelines(json_line({"step": step, **entry}) for entry in entries)

    def entries(self) -> Iterator[dict[str, Any]]:
        return (entry for entry in read_json_lines(self.path) if isinstance(entry.get("step"), int))

    def amend(self, step: int, values: Mapping[str, object]) -> None:
        """Replace those of a step's values that it has."""
        with publish(self.path) as file:
            for entry in self.entries():
                changes = {name: values[name] for name in values if name in entry and entry["step"] == step}
                file.write(json_line(entry | changes).encode())

    def rewind_to(self, step: int) -> None:
        """Forget the steps that a resumed run will take again."""
        if self.path.exists():
            with publish(self.path) as file:
                file.writelines(json_line(entry).encode() for entry in self.entries() if entry["step"] <= step)


def read_json_lines(path: Place) -> Iterator[dict[str, Any]]:
    """Nothing for a missing file."""
    if not path.is_file():
        return
    with open_stream(path) as file:
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # the end of a line that a killed job was writing
            if isinstance(entry, dict):
                yield entry


def write_problems(path: Place, problems: Iterable[Problem]) -> None:
    with publish(path) as file:
        file.writelines(json_line(problem._asdict()).encode() for problem in problems)


def json_line(entry: Mapping[str, object]) -> str:
    """JSON has no NaN, so that is null."""
    not_finite = [key for key, value in entry.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps({**entry, **dict.fromkeys(not_finite)}) + "\n"
