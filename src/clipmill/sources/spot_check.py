"""Reading a part of a source whose cost does not grow with the source."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from clipmill.errors import ClipmillError
from clipmill.sources.records import Record, Source, shuffled_numbers
from clipmill.storage.urls import is_url

_RECORDS_A_READ = 16


class Budget(NamedTuple):
    records: int
    bytes: int


ON_DISK = Budget(2048, 256 << 20)
REMOTE = Budget(256, 32 << 20)


def spot_check(source: Source, numbers: Sequence[int] | None = None, most: int | None = None) -> Iterator[Record]:
    """These records, or else random ones that are the same in every call, for as long as the budget lasts."""
    if numbers is None:
        numbers = shuffled_numbers(range(min(len(source), ON_DISK.records))[:most], len(source), seed=0)
    parts = (numbers[first : first + _RECORDS_A_READ] for first in range(0, len(numbers), _RECORDS_A_READ))
    return within_budget(record for part in parts for record in source.read(part))


def within_budget(records: Iterable[Record]) -> Iterator[Record]:
    size = 0
    with suppress(ClipmillError):  # the job that needs this record will report it
        for count, record in enumerate(records, start=1):
            yield record
            size += len(record.image)
            budget = REMOTE if is_url(record.origin) else ON_DISK
            if count >= budget.records or size >= budget.bytes:
                return
