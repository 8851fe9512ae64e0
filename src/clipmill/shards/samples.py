"""Reading samples from byte ranges of a tar, without the large members that nobody asks for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from clipmill.errors import ClipmillError
from clipmill.shards.tar import Member, group_samples, parse_samples, read_members

LARGE_MEMBER_BYTES = 1 << 20
_WINDOW_BYTES = 1 << 16

ReadRanges = Callable[[Sequence[tuple[int, int]]], list[bytes]]


class Span(NamedTuple):
    """The bytes of some neighbouring samples."""

    start: int
    end: int
    samples: int

    @property
    def is_large(self) -> bool:
        return self.end - self.start > self.samples * LARGE_MEMBER_BYTES


class _Unread(NamedTuple):
    read: ReadRanges
    start: int
    size: int

    def first(self, size: int) -> bytes:
        [data] = self.read([(self.start, self.start + size)])
        if len(data) < size:
            raise ClipmillError("A shard was truncated while it was in use. Restore it to continue this job.")
        return data


class LazyMembers(Mapping[str, bytes]):
    """A sample's members, of which the large ones are read each time that they are asked for."""

    def __init__(self, members: Mapping[str, bytes | _Unread]) -> None:
        self.stored = members

    def __getitem__(self, extension: str) -> bytes:
        member = self.stored[extension]
        return member if isinstance(member, bytes) else member.first(member.size)

    def __contains__(self, extension: object) -> bool:
        return extension in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def with_members(members: Mapping[str, bytes], added: Mapping[str, bytes]) -> Mapping[str, bytes]:
    """A larger copy, for which nothing is read."""
    return LazyMembers({**members.stored, **added}) if isinstance(members, LazyMembers) else {**members, **added}


def without_member(members: Mapping[str, bytes], extension: str) -> Mapping[str, bytes]:
    if isinstance(members, LazyMembers):
        return LazyMembers({name: each for name, each in members.stored.items() if name != extension})
    return {name: data for name, data in members.items() if name != extension}


def member_openings(members: Mapping[str, bytes]) -> Iterator[tuple[str, int, bytes]]:
    """Each member's extension, its size, and at least its first `LARGE_MEMBER_BYTES`."""
    for name, member in (members.stored if isinstance(members, LazyMembers) else members).items():
        if isinstance(member, bytes):
            yield name, len(member), member
        else:
            yield name, member.size, member.first(LARGE_MEMBER_BYTES)


def read_samples(
    read: ReadRanges, spans: Sequence[Span], images: Sequence[str] | None = None
) -> list[tuple[str, Mapping[str, bytes]]]:
    """Each sample's key and members. Given the extensions of `images`, other large members are read on demand."""
    is_walked = [images is not None and span.is_large for span in spans]
    parts = iter(read([span[:2] for span, walked in zip(spans, is_walked, strict=True) if not walked]))
    samples: list[tuple[str, Mapping[str, bytes]]] = []
    for span, walked in zip(spans, is_walked, strict=True):
        samples += _walk(read, span, images or ()) if walked else parse_samples(next(parts))
    return samples


def windowed(read: ReadRanges, start: int, end: int) -> Callable[[int, int], bytes]:
    """Reads at offsets from `start`, a little more than is asked for, so that small members cost one request."""
    window_start, window = 0, b""

    def read_at(offset: int, size: int) -> bytes:
        nonlocal window_start, window
        if not window_start <= offset <= window_start + len(window) - size:
            window_start = offset
            [window] = read([(start + offset, min(end, start + offset + max(size, _WINDOW_BYTES)))])
        return window[offset - window_start : offset - window_start + size]

    return read_at


def _walk(read: ReadRanges, span: Span, images: Sequence[str]) -> Iterator[tuple[str, LazyMembers]]:
    read_at, small = windowed(read, span.start, span.end), {}

    def with_small_data() -> Iterator[Member]:
        for member in read_members(read_at, span.end - span.start, whole_archive=False):
            if member.size <= LARGE_MEMBER_BYTES:
                small[member] = read_at(member.data_start, member.size)
            yield member

    for sample in group_samples(with_small_data()):
        present = [member.extension for member in sample]
        image = next((name for name in images if name in present), None)
        members: dict[str, bytes | _Unread] = {}
        for member in sample:
            later = _Unread(read, span.start + member.data_start, member.size)
            if member in small:
                members[member.extension] = small.pop(member)
            else:
                members[member.extension] = later.first(later.size) if member.extension == image else later
        yield sample[0].key, LazyMembers(members)
