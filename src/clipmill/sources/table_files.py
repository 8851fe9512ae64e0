"""The files of a table: one, those of a pattern, or those of a Hugging Face data set's folder."""

import glob
import re
from collections.abc import Iterator

from clipmill.errors import InputError
from clipmill.shards.patterns import expand_braces, is_shard_name
from clipmill.sources.archives import files_in_folder
from clipmill.sources.file_list import is_image_name
from clipmill.sources.splits import is_split_name
from clipmill.storage.files import entries_of
from clipmill.storage.urls import Place, Url, is_url, place_of

DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".token")
JSON = (".json", ".jsonl", ".ndjson", ".jsonlines")
ARROW = (".parquet", ".arrow")
TABLE_SUFFIXES = (*DELIMITED, *JSON, *ARROW)
# Hugging Face's image folders keep their captions in one of these.
_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def tables_at(name: str) -> list[Place]:
    """In a stable order. There are none if `name` is another kind of data."""
    place = place_of(name)
    if is_shard_name(name):
        return []
    if place.is_file():
        return [place]
    if place.is_dir():
        return _metadata_in(place) or list(_metadata_of_splits(place)) or _arrow_files_alone(place)
    if not re.search(r"[{*?[]", name) or not name.lower().endswith((*TABLE_SUFFIXES, "*", "}")):
        return []
    found = [place_of(path) for part in expand_braces(name) for path in _matches(part)]
    if not all(path.suffix.lower() in TABLE_SUFFIXES for path in found):
        return []
    if missing := [path for path in found if not path.is_file()]:
        raise InputError(f"There is no table at {missing[0]}, which {name} names. Restore it, or change the pattern.")
    return found


def _matches(pattern: str) -> list[str]:
    if pattern.startswith("http") or not re.search(r"[*?[]", pattern):
        return [pattern]
    if not is_url(pattern):
        return sorted(glob.glob(pattern, recursive=True))
    fixed = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    return sorted(map(str, Url(fixed).glob(pattern[len(fixed) + 1 :])))


def _metadata_in(folder: Place) -> list[Place]:
    return next(([folder / name] for name in _METADATA_NAMES if (folder / name).is_file()), [])


def _metadata_of_splits(folder: Place) -> Iterator[Place]:
    for entry in entries_of(folder):
        if entry.is_folder and is_split_name(entry.name):
            yield from _metadata_in(folder / entry.name)
        elif entry.is_folder and entry.name == "data":
            yield from _metadata_of_splits(folder / entry.name)


def _arrow_files_alone(folder: Place) -> list[Place]:
    """Beside tars or pictures, Parquet files only describe those."""
    found = []
    for name, _ in files_in_folder(folder):
        is_cover = is_image_name(name) and "/" not in name and (folder / "README.md").is_file()
        if is_shard_name(name) or (is_image_name(name) and not (is_cover and (folder / "data").is_dir())):
            return []
        # `datasets` keeps the results of `map` and `filter` beside the data.
        if name.lower().endswith(ARROW) and not name.rpartition("/")[2].startswith("cache-"):
            found.append(folder / name)
    return found
