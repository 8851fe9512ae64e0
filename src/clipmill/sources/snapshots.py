"""Datasets that exist only in a Python process, saved as ordinary tables.

A snapshot is a JSON Lines file in the user's cache, named by a digest of its rows. Images that have no file are saved
beside it, named by digests of their bytes. So whatever reads tables reads these, and a run's options stay plain text.
"""

import filecmp
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import xxhash

from clipmill.config.arguments import path_text
from clipmill.errors import ClipmillError, InputError
from clipmill.options.paths import absolute_sources
from clipmill.options.per_source import SOURCE_KEYS
from clipmill.parallel import map_in_threads, usable_cores
from clipmill.sources.file_list import is_image_name
from clipmill.sources.python_rows import ImageBytes, is_row, plain_row, rows_of
from clipmill.sources.records import Team
from clipmill.storage.files import publish_copy, user_cache
from clipmill.storage.urls import Url
from clipmill.terminal import log, track

_NAME = re.compile(r"snapshot-([0-9a-f]{32})\.jsonl")
_PATH = (str, os.PathLike, Url)


def with_snapshots(data: object) -> object:
    """A value of `train_data` in which each dataset in memory is replaced by the path of its snapshot."""
    if isinstance(data, _PATH):
        return path_text(data)
    if isinstance(data, Mapping):
        if "data" not in data and any(hasattr(each, "features") for each in data.values()):
            raise InputError(f"This data has the splits {', '.join(data)}. Give one of them, as in data['train'].")
        if data and not data.keys() & set(SOURCE_KEYS) and all(isinstance(each, list) for each in data.values()):
            raise InputError("This data is a dict of columns. Give pandas.DataFrame(data), or a list of its rows.")
        return {**data, "data": with_snapshots(data["data"])} if "data" in data else data
    if isinstance(data, list | tuple) and _lists_sources(data):
        return list(map(with_snapshots, data))
    return None if data is None else str(save_snapshot(data))


def source_names(data: object) -> list[str]:
    """The absolute name of each of one or several datasets."""
    named = with_snapshots(data)
    names = named if isinstance(named, list) else [named]
    if not all(isinstance(name, str) for name in names):
        raise InputError("Give the data as a path, a DataFrame or an indexable dataset, or as a list of those.")
    return [absolute_sources(str(name)) for name in names]


def joined_sources(data: object) -> str:
    if not (names := source_names(data)):
        raise InputError("The data is an empty list.")
    return "::".join(names)


def digests_in(names: str) -> list[str]:
    """Of the snapshots among these paths."""
    return _NAME.findall(names)


def require_same_snapshots(names: Sequence[str | None], team: Team) -> None:
    """Every rank calls this. Each has made its own snapshots, and an unseeded shuffle would make them differ."""
    digests = team.on_all(lambda: [digests_in(name or "") for name in names])
    if others := [rank for rank, own in enumerate(digests) if own != digests[0]]:
        raise InputError(
            f"Rank {others[0]} was given other data than rank 0. Give every rank the whole dataset in the same order, "
            "and seed any shuffle or split."
        )


def save_snapshot(data: object) -> Path:
    folder, digest = user_cache() / "snapshots", xxhash.xxh3_128()
    count, rows = rows_of(data)

    def save_image(image: ImageBytes) -> str:
        name = f"{xxhash.xxh3_128_hexdigest(image.data)}.{image.extension}"
        path = folder / "images" / name[:2] / name
        if not (path.is_file() and path.stat().st_size == len(image.data)):
            with _scratch_file(path.parent) as file:
                file.write(image.data)
                file.flush()
                os.replace(file.name, path)
        return str(path)

    def line_of(numbered: tuple[int, Mapping[object, object]]) -> bytes:
        return json.dumps(plain_row(*numbered, save_image)).encode() + b"\n"

    own_folder = json.dumps(str(folder))[1:-1].encode()
    try:
        with _scratch_file(folder) as file:
            for line in track(map_in_threads(line_of, enumerate(rows), usable_cores()), "reading the data", count):
                file.write(line)
                digest.update(line.replace(own_folder, b""))  # the same for every user
            file.flush()
            table = folder / f"snapshot-{digest.hexdigest()}.jsonl"
            if not (table.is_file() and filecmp.cmp(table, file.name, shallow=False)):
                publish_copy(Path(file.name), table)
    except OSError as error:
        raise ClipmillError(
            f"Cannot save the data in {folder}: {error.strerror}. Set XDG_CACHE_HOME to a folder with room."
        ) from None
    log.info(f"the {count:,} rows of this {type(data).__name__} are read from {table}")
    return table


def _lists_sources(items: Sequence[object]) -> bool:
    """As opposed to the rows of one dataset."""
    first = items[0] if items else ""
    if isinstance(first, _PATH):
        return not is_image_name(path_text(first))
    if isinstance(first, Mapping):
        return "data" in first or first.keys() <= set(SOURCE_KEYS)
    return not is_row(first)


@contextmanager
def _scratch_file(folder: Path) -> Iterator[BinaryIO]:
    """Other ranks may be writing the same data."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".{secrets.token_hex(8)}"
    try:
        with open(path, "wb") as file:
            yield file
    finally:
        path.unlink(missing_ok=True)
