"""Records, and the protocol of the data sources that give them by number."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from clipmill.seeds import permute

T = TypeVar("T")


class Record(NamedTuple):
    """One stored sample, not yet decoded."""

    key: str
    origin: str  # the shard, or the image's own file
    image: bytes
    members: Mapping[str, bytes]  # the rest, by WebDataset extension


class UnusableRecord(Record):
    """In place of a sample that turns out to be lost or incomplete only when its shard is read."""

    @classmethod
    def of(cls, key: str, origin: str, reason: str) -> "UnusableRecord":
        """Without a `reason` it is replaced, but does not count as damaged."""
        return cls(key, origin, b"", {"reason": reason.encode(errors="backslashreplace")})

    @property
    def reason(self) -> str:
        return self.members["reason"].decode()


@runtime_checkable
class Prefetcher(Protocol):
    def prefetch(self, numbers: Sequence[int]) -> None:
        """Begin to fetch records that will soon be read."""


class Source(Protocol):
    """Records by number."""

    def __len__(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Identifies the records and their order, wherever they are kept."""

    def read(self, numbers: Sequence[int]) -> list[Record]:
        """Several at once, so that neighbours cost one read. A fault of the storage raises; it never skips."""


class Team(Protocol):
    """The ranks that open a source together, and divide that work."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def on_all(self, action: Callable[[], T]) -> list[T]: ...

    def on_main(self, action: Callable[[], T]) -> T: ...


def share_of(count: int, team: Team) -> range:
    """This rank's part of `range(count)`; neighbours stay together."""
    return range(count * team.rank // team.size, count * (team.rank + 1) // team.size)


def shuffled_numbers(places: range, total: int, seed: int) -> list[int]:
    """The numbers at these places of a shuffle of `range(total)`, which is never held in memory."""
    values = np.arange(places.start, places.stop, dtype=np.uint64)
    return permute(values, total, np.full_like(values, seed)).tolist()


class Alone:
    rank, size = 0, 1

    def on_all(self, action: Callable[[], T]) -> list[T]:
        return [action()]

    def on_main(self, action: Callable[[], T]) -> T:
        return action()


class Head:
    """A source's first records."""

    def __init__(self, whole: Source, count: int) -> None:
        self._whole = whole
        self._count = min(count, len(whole))

    def __len__(self) -> int:
        return self._count

    @property
    def fingerprint(self) -> str:
        return f"{self._whole.fingerprint}:{self._count}"

    def read(self, numbers: Sequence[int]) -> list[Record]:
        return self._whole.read(numbers)


class Chain:
    """Sources, concatenated."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        self._firsts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(" ".join(part.fingerprint for part in self.parts).encode()).hexdigest()[:16]

    def read(self, numbers: Sequence[int]) -> list[Record]:
        records: dict[int, Record] = {}
        for part, group in itertools.groupby(sorted(numbers), lambda n: bisect.bisect_right(self._firsts, n) - 1):
            own = list(group)
            records.update(zip(own, self.parts[part].read([n - self._firsts[part] for n in own]), strict=True))
        return [records[number] for number in numbers]

    def prefetch(self, numbers: Sequence[int]) -> None:
        for part, (first, end) in zip(self.parts, itertools.pairwise(self._firsts), strict=True):
            if isinstance(part, Prefetcher):
                part.prefetch([number - first for number in numbers if first <= number < end])
