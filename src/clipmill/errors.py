"""Errors that are shown as a few lines, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class ClipmillError(Exception):
    """A failure whose message names the cause and the cure."""

    exit_code = 1
    is_on_all_ranks = False  # if so, they can still save together


class InputError(ClipmillError):
    """A flag, file or dataset is wrong."""

    exit_code = 2


class DamagedSampleError(ClipmillError):
    """One sample cannot be used; the message is the reason."""


class Problem(NamedTuple):
    """Something wrong with data, which may or may not stop a job."""

    kind: str
    where: str
    reason: str

    def describe(self) -> str:
        return f"{self.where}: {self.reason}"


def missing_transformers(model: str) -> InputError:
    cure = "Install clipmill with the [transformers] extra"
    return InputError(f"Cannot create the model {model}: the transformers package is missing. {cure}.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no known name is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def listing(items: Sequence[str | Problem], most: int = 10) -> str:
    """Indented lines to append to a message, cut short after `most`."""
    lines = [item.describe() if isinstance(item, Problem) else item for item in items[:most]]
    if len(items) > most:
        lines.append(f"and {len(items) - most:,} more")
    return "".join(f"\n  {line}" for line in lines)


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return str(error).strip().split("\n")[0][:300] or type(error).__name__
