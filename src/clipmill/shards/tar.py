"""Walking tar headers, and grouping members into WebDataset samples.

`tarfile` ends quietly at many kinds of damage, and is too slow to run on every sample of a batch.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple
from zlib import adler32

BLOCK = 512
_ZERO_BLOCK = bytes(BLOCK)
_REGULAR_FILES = b"0\x007"
_WITHOUT_DATA = b"123456"
_EXTENDED_HEADERS = b"xLK"
_PAX = ord("x")
_MAX_EXTENDED_HEADER = 1 << 20
_MAX_PADDING = 1 << 22

Read = Callable[[int, int], bytes]  # (offset, size) -> bytes


class DamagedTarError(Exception):
    """The archive cannot be read past some byte; the message says which."""


class Member(NamedTuple):
    key: str
    extension: str
    header_start: int  # includes any extended headers
    data_start: int
    size: int

    @property
    def end(self) -> int:
        return self.data_start + self.size + -self.size % BLOCK


def reader_of(file: BinaryIO) -> Read:
    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(size)

    return read


def read_files(read: Read, length: int, *, whole_archive: bool = True) -> Iterator[tuple[bytes, int, int, int]]:
    """Each regular file's name, first header, data start and size. The last one may be cut: the error follows it."""
    offset = header_start = 0
    extended: dict[bytes, bytes] = {}
    while offset < length or whole_archive:
        header = read(offset, BLOCK)
        if len(header) < BLOCK:
            raise DamagedTarError(f"is truncated at byte {length:,}")
        if header == _ZERO_BLOCK:
            _check_ending(read, offset, length)
            return
        kind, data_start = header[156], offset + BLOCK
        try:
            if kind in _EXTENDED_HEADERS:
                size = _extended_size(header)
                if data_start + size > length:
                    raise DamagedTarError(f"is truncated at byte {length:,}")
                data = read(data_start, min(size, _MAX_EXTENDED_HEADER))
                # webdataset puts a record with nothing but the time before every member.
                if kind != _PAX or b" path=" in data or b" size=" in data:
                    extended |= _extended_fields(kind, data)
                offset = data_start + size + -size % BLOCK
                continue
            size = _checked_size(header)
            if kind in _WITHOUT_DATA:
                size = 0
            elif b"size" in extended:
                size = _natural(int(extended[b"size"]))
        except ValueError:
            raise DamagedTarError(_describe_bad_header(header, offset)) from None
        if kind in _REGULAR_FILES:
            yield extended.get(b"path") or _plain_name(header), header_start, data_start, size
        offset = header_start = data_start + size + -size % BLOCK
        extended = {}
        if offset > length:
            raise DamagedTarError(f"is truncated at byte {length:,}")


def read_members(read: Read, length: int, *, whole_archive: bool = True) -> Iterator[Member]:
    """The files that belong to samples."""
    for path, header_start, data_start, size in read_files(read, length, whole_archive=whole_archive):
        if name := split_name(path.decode(errors="surrogateescape")):
            yield Member(*name, header_start, data_start, size)


def split_name(name: str) -> tuple[str, str] | None:
    """The key, which ends at the base name's first dot, and the extension."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    # Hidden files, such as macOS's `._x`, and top-level `__name__` entries are no samples.
    if not stem or (name.startswith("__") and name.partition("/")[0].endswith("__")):
        return None
    return folder + slash + stem, extension.lower()


def group_samples(members: Iterable[Member]) -> Iterator[list[Member]]:
    """Consecutive members with one key are a sample; a repeated extension starts the next.

    A sample is given out only once the next has begun, so one that damage may have cut never is.
    """
    sample: dict[str, Member] = {}
    key = None
    for member in members:
        if sample and (member.key != key or member.extension in sample):
            yield list(sample.values())
            sample = {}
        key = member.key
        sample[member.extension] = member
    if sample:
        yield list(sample.values())


def parse_samples(data: bytes) -> list[tuple[str, dict[str, bytes]]]:
    """The key and the members of each sample in a byte range that an index gave."""
    members = read_members(lambda offset, size: data[offset : offset + size], len(data), whole_archive=False)
    return [
        (sample[0].key, {m.extension: data[m.data_start : m.data_start + m.size] for m in sample})
        for sample in group_samples(members)
    ]


def _natural(number: int) -> int:
    if number < 0:
        raise ValueError
    return number


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form
        return int.from_bytes(field[1:], "big")
    return _natural(int(field.split(b"\0", 1)[0].strip() or b"0", 8))


def _checked_size(header: bytes) -> int:
    try:  # the usual spelling, which is worth a short cut: this runs for every member that is read
        stored, size = int(header[148:156].rstrip(b"\0 "), 8), int(header[124:136].rstrip(b"\0 "), 8)
    except ValueError:
        stored, size = _number(header[148:156]), _number(header[124:136])
    # Adler-32's low half is one plus the sum of the bytes, modulo 65521, and far quicker than `sum`.
    # The checksum's own field counts as eight spaces.
    total = (adler32(header) & 0xFFFF) - (adler32(header[148:156]) & 0xFFFF) + 256
    if (total - stored) % 65521 or size < 0:
        raise ValueError
    return size


# The headers of PAX records are nearly all alike.
_extended_size = lru_cache(maxsize=256)(_checked_size)


def _extended_fields(kind: int, data: bytes) -> dict[bytes, bytes]:
    if kind != _PAX:
        return {b"path" if kind == ord("L") else b"linkpath": data.split(b"\0", 1)[0]}
    fields = {}
    position = 0
    while position < len(data) and data[position]:  # records read "<length> <name>=<value>\n"
        space = data.index(b" ", position)
        end = position + int(data[position:space])
        if end <= space:
            raise ValueError
        name, _, value = data[space + 1 : end - 1].partition(b"=")
        fields[name] = value
        position = end
    return fields


def _plain_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].split(b"\0", 1)[0] + b"/" + name
    return name


def _check_ending(read: Read, offset: int, length: int) -> None:
    if length - offset > _MAX_PADDING or read(offset, length - offset).strip(b"\0"):
        raise DamagedTarError(f"has an end mark or a hole at byte {offset:,} of {length:,}")


def _describe_bad_header(header: bytes, offset: int) -> str:
    if offset:
        return f"has a damaged header at byte {offset:,}"
    compressed = header.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"))
    return "is compressed (decompress it first)" if compressed else "is not a tar file"
