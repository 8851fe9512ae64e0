"""Every sample's uid: the one in its JSON, or else a stable one that is made from the sample itself.

A stable uid ends in `MARK`, so a subset shows whether matching it is worth a pass over samples without uids.
docs/formats.md has the definition, which stored subsets and tables depend on.
"""

import re
from collections.abc import Iterable, Mapping

import xxhash

from clipmill.shards.index import uid_in
from clipmill.shards.samples import LARGE_MEMBER_BYTES, member_openings, with_members
from clipmill.sources.records import Record

MARK = bytes.fromhex("c11f5ab1e1")
ADDED = "/"  # begins the name of a member that no tar has, and that a source adds to its records
_MEMBER = "uid"  # holds the uid of a sample whose JSON cannot
_STABLE = re.compile(b"[0-9a-f]{22}" + MARK.hex().encode())
_OBJECT = re.compile(rb'\s*\{\s*(?=["}])')


def uid_of(record: Record) -> str:
    """32 hexadecimal digits, the same wherever the data is kept and however it is ordered, chosen or mixed."""
    return sample_uid(record.key, record.members, record.image).hex()


def sample_uid(key: str, members: Mapping[str, bytes], image: bytes | None = None) -> bytes:
    """It makes no difference which member is taken for the `image`, or whether any is."""
    if uid := uid_in(members.get("json", b"")):
        return uid
    if _STABLE.fullmatch(written := members.get(_MEMBER, b"")):
        return bytes.fromhex(written.decode())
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
    stored, digits = members.get("json", b"{}"), uid.hex().encode()
    if b'"uid"' in stored or not (opening := _OBJECT.match(stored)):
        return with_members(members, {_MEMBER: digits})
    rest = stored[opening.end() :]
    return with_members(members, {"json": b'{"uid": "%s"%s%s' % (digits, b", " if rest[:1] == b'"' else b"", rest)})
