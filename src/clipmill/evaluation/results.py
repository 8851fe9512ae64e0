"""`eval_results.jsonl`: DataComp's lines, each marked with the model that it is about."""

import hashlib
import json
import math
from dataclasses import dataclass
from typing import Self

from clipmill.contracts import Json
from clipmill.errors import InputError
from clipmill.evaluation.metrics import Scores
from clipmill.storage.files import publish, publish_text
from clipmill.storage.urls import Place
from clipmill.terminal import log

FORMAT_VERSION = 1
ResultLine = Json


def result_line(key: str, name: str, scores: Scores, main_metric: str | None) -> ResultLine:
    """JSON has no NaN, so that is null."""
    metrics = {k: None if v is None or not math.isfinite(v) else v for k, v in scores.items()}
    return {"key": key, "dataset": name, "metrics": metrics | {"main_metric": metrics.get(main_metric or "")}}


@dataclass(frozen=True)
class Results:
    path: Place
    mark: Json
    lines: dict[str, ResultLine]  # by task key

    @classmethod
    def open(cls, path: Place, digest: str, step: int | None) -> Self:
        """A file with anything else in it, such as an earlier step's results, is first kept under another name."""
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = path.read_bytes() if path.is_file() else b""
        lines = [_parse(text) for text in stored.splitlines() if text.strip()]
        if any(line["clipmill"].get("format_version", 1) != FORMAT_VERSION for line in lines):
            raise InputError(f"{path} was written by a newer clipmill. Upgrade, or give another --output-dir.")
        own = [line for line in lines if line["clipmill"].get("model") == digest]
        mark = {"format_version": FORMAT_VERSION, "model": digest, "step": step}
        results = cls(path, mark, {line["key"]: line for line in own})
        if len(own) < len(lines):
            aside = path.with_name(f"{path.stem}.earlier-{hashlib.sha256(stored).hexdigest()[:8]}.jsonl")
            with publish(aside) as file:
                file.write(stored)
            log.warning(f"{len(lines) - len(own)} line(s) of {path} are not this model's. They are kept in {aside}.")
        results._write()  # also shows, before any work, whether the place can be written
        return results

    def add(self, line: ResultLine) -> None:
        self.lines[line["key"]] = line | {"clipmill": self.mark}
        self._write()

    def _write(self) -> None:
        publish_text(self.path, "".join(json.dumps(line) + "\n" for line in self.lines.values()))


def _parse(text: bytes) -> ResultLine:
    """A line that is damaged, or another program's, has an empty mark."""
    try:
        line = json.loads(text)
        if isinstance(line["clipmill"], dict) and isinstance(line["key"], str) and "main_metric" in line["metrics"]:
            return line
    except (ValueError, KeyError, TypeError):
        pass
    return {"clipmill": {}}
