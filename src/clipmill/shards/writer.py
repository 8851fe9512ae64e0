"""Writing WebDataset shards whose bytes depend on the samples alone."""

import itertools
import json
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import xxhash

from clipmill.shards.index import IndexBuilder, store_beside
from clipmill.shards.manifest import ShardFacts
from clipmill.shards.tar import BLOCK
from clipmill.storage.disk import write_behind
from clipmill.storage.files import publish, publish_text
from clipmill.storage.urls import Place

Sample = tuple[str, Mapping[str, bytes]]  # the key, and the members by extension

_SAFE_KEY = re.compile(r"(?!__)[\w-]+(/[\w-]+)*")
_UNSAFE = re.compile(r"[^\w-]+")
_WRITE_BEHIND_BYTES = 16 << 20
_PADDING = bytes(BLOCK)
_END_MARK = bytes(2 * BLOCK)
_TEMPLATE = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_TEMPLATE_SUM = sum(_TEMPLATE[:124] + _TEMPLATE[135:148] + b" " * 8 + _TEMPLATE[156:])


def write_shards(folder: Path, samples: Iterable[Sample], shard_size: int, name: str = "{:05d}.tar") -> dict[str, int]:
    """Write the shards and then `sizes.json`; return each shard's count."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes: dict[str, int] = {}
    for number, group in enumerate(split_into_shards(samples, shard_size)):
        shard = folder / name.format(number)
        sizes[shard.name] = write_shard(shard, group).samples
    publish_text(folder / "sizes.json", json.dumps(sizes, indent=1))
    return sizes


def split_into_shards(samples: Iterable[Sample], shard_size: int) -> Iterator[Iterator[Sample]]:
    """Lazy groups, so that no shard is held in memory. Use each one up before asking for the next."""
    remaining = iter(samples)
    for first in remaining:
        yield itertools.chain([first], itertools.islice(remaining, shard_size - 1))


def write_classification_set(
    folder: Path, samples: Iterable[Sample], class_names: Sequence[str], templates: Sequence[str]
) -> None:
    """Write samples that have a `cls` member in CLIP_benchmark's layout."""
    shards = write_shards(folder / "test", samples, shard_size=5000, name="{}.tar")
    publish_text(folder / "classnames.txt", "\n".join(class_names) + "\n")
    publish_text(folder / "zeroshot_classification_templates.txt", "\n".join(templates) + "\n")
    publish_text(folder / "test" / "nshards.txt", f"{len(shards)}\n")


def write_shard(path: Place, samples: Iterable[Sample]) -> ShardFacts:
    """Write one shard and its index. Keys that are unsafe to extract, or repeated in the shard, are changed."""
    index, checksum, size = IndexBuilder(), xxhash.xxh3_128(), 0
    keys: set[str] = set()
    with publish(path) as file:
        for given_key, members in samples:
            key = take_key(given_key, keys)
            parts: list[bytes] = []
            described = []
            for extension, data in members.items():
                extension = extension.replace("\\", "_")
                parts += _header(f"{key}.{extension}", len(data)), data, _PADDING[: -len(data) % BLOCK]
                described.append((extension, len(data), data))
            stored = b"".join(parts)
            file.write(stored)
            checksum.update(stored)
            index.add(key, size, size + len(stored), described)
            if size % _WRITE_BEHIND_BYTES + len(stored) >= _WRITE_BEHIND_BYTES:
                write_behind(file)
            size += len(stored)
        file.write(_END_MARK)
        checksum.update(_END_MARK)
    store_beside(path, size + len(_END_MARK), index)
    return ShardFacts(path.name, len(keys), size + len(_END_MARK), checksum.hexdigest(), index.digest, index.layouts)


def take_key(wanted: str, taken: set[str]) -> str:
    """A safe key that is new to `taken`, and is added to it."""
    key = wanted if _SAFE_KEY.fullmatch(wanted) else _UNSAFE.sub("_", wanted).strip("_") or "sample"
    while key in taken:
        key = f"{key}-{len(taken)}"
    taken.add(key)
    return key


def _header(name: str, size: int) -> bytes:
    if len(name) > 100 or not name.isascii():
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.PAX_FORMAT)
    # `tarfile` would take most of the time of copying a sample. These are the bytes that it would give.
    encoded, digits = name.encode(), b"%011o" % size
    checksum = _TEMPLATE_SUM + sum(encoded) + sum(digits)
    before_checksum = encoded.ljust(100, b"\0") + _TEMPLATE[100:124] + digits + _TEMPLATE[135:148]
    return before_checksum + b"%06o" % checksum + _TEMPLATE[154:]
