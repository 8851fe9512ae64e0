"""Every sample's uid: the one in its JSON, or else a stable one that is made from the sample itself.

A stable uid ends in `MARK`, so a subset shows whether matching it is worth a pass over samples without uids.
docs/reference/formats.md has the definition, which stored subsets and tables depend on.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from clipmill.shards.index import uid_in
from clipmill.shards.samples import LARGE_MEMBER_BYTES, member_openings, with_members
from clipmill.shards.subsets import UID, Uids, read_subset
from clipmill.sources.records import Record

MARK = bytes.fromhex("c11f5ab1e1")
ADDED = "/"  # begins the name of a member that no tar has, and that a source adds to its records
IDENTITY = f"{ADDED}identity"  # of a sample whose key and members depend on the options that it is read with
WHEN_STABLE_UIDS_CHANGE = "A sample without a `uid` is known by its name and contents, so an edit gives it another uid."
_MEMBER = "uid"  # holds the uid of a sample whose JSON cannot
_STABLE = re.compile(b"[0-9a-f]{22}" + MARK.hex().encode())
_OBJECT = re.compile(rb'\s*\{\s*(?=["}])')
_BY_CHANCE_BITS = 24  # of a billion other uids, one may well end in the mark


class SubsetFile(NamedTuple):
    path: str
    checksum: str
    size: int
    has_stable_uids: bool

    @classmethod
    def read(cls, path: str) -> Self:
        digest, size, stable = xxhash.xxh3_128(), 0, 0
        for chunk in read_subset(path):
            digest.update(chunk.tobytes())
            size, stable = size + len(chunk), stable + int(are_stable(chunk).sum())
        return cls(path, digest.hexdigest(), size, stable > size >> _BY_CHANCE_BITS)

    @property
    def how_it_matches(self) -> str:
        return (
            WHEN_STABLE_UIDS_CHANGE if self.has_stable_uids else "Each sample needs its `uid` in its .json or its row."
        )


def are_stable(uids: Uids) -> NDArray[np.bool_]:
    return np.ascontiguousarray(uids).view(f"V{UID.itemsize - len(MARK)},S{len(MARK)}")["f1"] == MARK


def uid_of(record: Record) -> str:
    """32 hexadecimal digits, the same wherever the data is kept and however it is ordered, chosen or mixed."""
    return sample_uid(record.key, record.members, record.image).hex()


def sample_uid(key: str, members: Mapping[str, bytes], image: bytes | None = None) -> bytes:
    """In a tar, it makes no difference which member is taken for the `image`, or whether any is."""
    if uid := _written_uid(members):
        return uid
    if IDENTITY in members:
        key, members = members[IDENTITY].decode(), {}
    contents = [(size, data) for name, size, data in member_openings(members) if not name.startswith(ADDED)]
    if image is not None:
        contents.append((len(image), image))
    return stable_uid(key, contents)


def stable_uid(name: str, contents: Iterable[tuple[int, bytes]]) -> bytes:
    """Of a name, and of the sizes and bytes of some files in any order. Only a file's first MiB is looked at."""
    digests = sorted(xxhash.xxh3_128_digest(data[:LARGE_MEMBER_BYTES], seed=size) for size, data in contents)
    digest = xxhash.xxh3_128_digest(b"".join([name.encode(errors="surrogatepass"), b"\0", *digests]))
    return digest[: -len(MARK)] + MARK


def with_uid(members: Mapping[str, bytes], uid: bytes) -> Mapping[str, bytes]:
    """Members that keep this stable uid under any key and with any picture. The rest of the JSON keeps its bytes."""
    if _written_uid(members):
        return members
    stored, digits = members.get("json", b"{}"), uid.hex().encode()
    if b'"uid"' in stored or not (opening := _OBJECT.match(stored)):
        return members if _MEMBER in members else with_members(members, {_MEMBER: digits})
    rest = stored[opening.end() :]
    return with_members(members, {"json": b'{"uid": "%s"%s%s' % (digits, b", " if rest[:1] == b'"' else b"", rest)})


def stored_members(members: Mapping[str, bytes]) -> list[str]:
    """The names of those that a tar would have."""
    return [name for name in members if not name.startswith(ADDED)]


def _written_uid(members: Mapping[str, bytes]) -> bytes | None:
    if uid := uid_in(members.get("json", b"")):
        return uid
    written = members.get(_MEMBER, b"")
    return bytes.fromhex(written.decode()) if _STABLE.fullmatch(written) else None
