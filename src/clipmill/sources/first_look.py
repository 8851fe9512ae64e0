"""The first few samples of some shards, which show what kind of data they hold. No shard is downloaded for them."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from clipmill.errors import InputError
from clipmill.shards.samples import LARGE_MEMBER_BYTES, windowed
from clipmill.shards.tar import DamagedTarError, Member, group_samples, read_members
from clipmill.sources.stream import DamagedShardError, samples_of
from clipmill.storage.files import read_ranges
from clipmill.storage.urls import is_url

_SAMPLES = 8  # they are part of the fingerprint
_SHARDS_TO_TRY = 3


class FirstSample(NamedTuple):
    key: str
    shard: str
    members: dict[str, bytes]  # a large one is empty
    sizes: dict[str, int]


def first_samples(shards: Iterable[tuple[str, int]]) -> list[FirstSample]:
    """Given each shard's name and size. Damage is reported when training reaches it."""
    for name, size in itertools.islice(shards, _SHARDS_TO_TRY):
        if is_url(name):
            with suppress(DamagedTarError, InputError):  # compressed, or on a server without ranges
                if first := list(itertools.islice(_by_ranges(name, size), _SAMPLES)):
                    return first
        first = []
        with suppress(DamagedShardError), closing(_in_sequence(name)) as samples:
            first += itertools.islice(samples, _SAMPLES)
        if first:
            return first
    return []


def _in_sequence(name: str) -> Generator[FirstSample, None, None]:
    with closing(samples_of(name)) as samples:
        for key, members in samples:
            small = {extension: data if len(data) <= LARGE_MEMBER_BYTES else b"" for extension, data in members.items()}
            yield FirstSample(key, name, small, {extension: len(data) for extension, data in members.items()})


def _by_ranges(name: str, size: int) -> Iterator[FirstSample]:
    read, small = windowed(partial(read_ranges, name), 0, size), {}

    def with_small_data() -> Iterator[Member]:
        for member in read_members(read, size):
            small[member] = read(member.data_start, member.size) if member.size <= LARGE_MEMBER_BYTES else b""
            yield member

    for sample in group_samples(with_small_data()):
        members = {member.extension: small[member] for member in sample}
        yield FirstSample(sample[0].key, name, members, {member.extension: member.size for member in sample})
