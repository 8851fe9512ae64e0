"""Which members a shard's samples have."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Layout:
    """A set of members that some of a shard's samples have."""

    extensions: tuple[str, ...]
    blank: tuple[str, ...]  # those that hold nothing but white space
    count: int
    first_key: str
    too_large: bool  # a member is over the limit

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Layout":
        extensions, blank = tuple(stored["extensions"]), tuple(stored["blank"])
        return cls(extensions, blank, stored["count"], stored["first_key"], stored["too_large"])


def distinct_layout_sets(by_shard: Iterable[Sequence[Layout]]) -> tuple[list[Sequence[Layout]], list[int]]:
    """The distinct lists of layouts, of which even a huge pool has few, and the number of each shard's list.

    Lists that differ only in their example keys are the same, and the first of them gives the keys.
    """
    distinct: dict[Hashable, tuple[int, Sequence[Layout]]] = {}
    numbers = []
    for layouts in by_shard:
        kind = tuple((each.extensions, each.blank, each.count, each.too_large and each.first_key) for each in layouts)
        number, _ = distinct.setdefault(kind, (len(distinct), layouts))
        numbers.append(number)
    return [layouts for _, layouts in distinct.values()], numbers
