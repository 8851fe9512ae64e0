"""From what a user types for one source to a list of shards."""

import contextlib
import glob
import itertools
import json
import os
import re
from collections.abc import Collection, Sequence

from braceexpand import braceexpand

from clipmill.errors import InputError, listing
from clipmill.shards import manifest
from clipmill.shards.manifest import ManifestCache
from clipmill.storage.files import entries_of
from clipmill.storage.urls import Place, Url, is_url, place_of
from clipmill.terminal import log

MAX_SHARDS = 20_000_000
PIPE = "pipe:"
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_QUIET_FLAGS = r"(\s+--(quiet|only-show-errors|no-progress))*"
_AWS_COPY = re.compile(
    rf"""pipe:\s*aws\s+s3\s+cp{_QUIET_FLAGS}\s+(["']?)(?P<url>s3://[^\s"']+)\3\s+-{_QUIET_FLAGS}\s*"""
)


def find_shards(
    source: str, *, compressed: bool = False, commands: bool = False, manifests: ManifestCache | None = None
) -> Sequence[str]:
    """Expand braces, globs and folders, in a stable order. Shards named by braces may be missing."""
    if copied := _AWS_COPY.fullmatch(source):
        source = copied["url"]
    if source.startswith(PIPE):
        if not commands:
            raise InputError(
                f"{source} is a command, which only `train` reads. Give a path, or an s3:// or http:// URL."
            )
        return expand_braces(source)
    manifests = ManifestCache() if manifests is None else manifests
    parts = [_expand_part(part, manifests) for part in expand_braces(source)]
    paths = parts[0] if len(parts) == 1 else list(itertools.chain.from_iterable(parts))
    if not compressed and (example := first_compressed(paths)):
        raise InputError(f"{example} is compressed, and this needs random access to shards. Decompress it to a .tar.")
    is_listed = any(manifests.values())
    if not (is_listed or any(place_of(path).is_file() for path in (paths[:5] if is_url(source) else paths))):
        raise InputError(f"No tar shards at {source!r}. Give a folder of .tar files, a glob or a brace pattern.")
    return paths


def is_shard_name(path: str) -> bool:
    return path.lower().endswith((".tar", *_COMPRESSED))


def first_compressed(paths: Sequence[str]) -> str | None:
    if isinstance(paths, manifest.Paths):  # a manifest lists only plain tars
        return None
    return next((path for path in paths if path.lower().endswith(_COMPRESSED)), None)


def expand_braces(source: str) -> list[str]:
    if os.path.exists(source):
        return [source]
    too_many = InputError(f"{source} names more than {MAX_SHARDS:,} shards. Check the range.")
    if any(abs(int(last) - int(first)) >= MAX_SHARDS for first, last in re.findall(r"\{(\d+)\.\.(\d+)\}", source)):
        raise too_many
    try:
        parts = list(itertools.islice(braceexpand(source, escape=False), MAX_SHARDS + 1))
    except ValueError:
        raise InputError(f"The braces in {source} do not match. A range looks like {{000..099}}.") from None
    if len(parts) > MAX_SHARDS:
        raise too_many
    return parts


def _expand_part(part: str, manifests: ManifestCache) -> Sequence[str]:
    if part.startswith(("http://", "https://")):  # which cannot be listed, and where `?` begins a query
        listed = None if is_shard_name(part.partition("?")[0]) else manifests[place_of(part)]
        return listed.paths if listed else [part]
    if is_url(part):  # the manifest is asked first, since credentials may allow reading and not listing
        is_folder = not is_shard_name(part) and (manifest.has_manifest(place_of(part)) or place_of(part).is_dir())
    else:
        is_folder = place_of(part).is_dir()
    if is_folder:
        return _shards_below(place_of(part), manifests)
    if not re.search(r"[*?[]", part) or os.path.exists(part):
        return [part]
    if is_url(part):
        fixed = re.split(r"[*?[]", part)[0].rpartition("/")[0]
        matches = {str(url): is_folder for url, is_folder in Url(fixed).matches(part[len(fixed) + 1 :].rstrip("/"))}
    else:
        matches = {path: os.path.isdir(path) for path in glob.glob(part, recursive=True)}
    shards: list[str] = []
    for path, is_folder in sorted(matches.items()):
        if is_folder:
            shards += _shards_below(place_of(path), manifests)
        elif is_shard_name(path):
            shards.append(path)
    return list(dict.fromkeys(shards))


def _shards_below(folder: Place, manifests: ManifestCache, ancestors: frozenset[Place] = frozenset()) -> Sequence[str]:
    if folder.resolve() in ancestors:  # a link that points back up
        return []
    stored = manifests[folder]
    if stored and len(stored.paths) > manifest.MANY_SHARDS:
        return stored.paths
    try:
        entries = entries_of(folder)
    except OSError as error:
        if stored:
            return stored.paths
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    names = {entry.name for entry in entries}
    if manifest.WORK_FOLDER in names and not stored:
        raise InputError(f"{folder} is unfinished. Run the `pack` or `reshard` command that began it again.")
    if ancestors and not stored and "meta.json" in names and (resharded := _by_meta_json(folder, names)):
        return resharded
    shards: list[str] = []
    for name, is_folder, _ in (entry for entry in entries if not entry.name.startswith(".")):
        if is_folder:
            shards += _shards_below(folder / name, manifests, ancestors | {folder.resolve()})
        elif is_shard_name(name):
            shards.append(str(folder / name))
    # A listing cannot show what is missing, but img2dataset's stats files and our manifest can.
    expected = {name.removesuffix("_stats.json") + ".tar" for name in names if re.fullmatch(r"\d+_stats\.json", name)}
    if expected & names and expected - names:
        shards = sorted({*shards, *(str(folder / name) for name in expected)})
    return sorted({*shards, *stored.paths}) if stored else shards


def _by_meta_json(folder: Place, names: Collection[str]) -> list[str] | None:
    """As DataComp reads a subfolder that its resharder wrote. That leaves an earlier job's shards in place."""
    with contextlib.suppress(ValueError, KeyError, TypeError, IndexError):  # another program's file of that name
        meta = json.loads((folder / "meta.json").read_bytes())
        count, form = int(meta["output_shard_count"]), meta["output_shard_format"]
        if count <= MAX_SHARDS and re.fullmatch(r"[^/{}]*\{0?(:0?\d{0,2}d?)?\}[^/{}]*", form):
            own = list(map(form.format, range(count)))
            if others := sorted(set(filter(is_shard_name, names)).difference(own)):
                log.warning(
                    f"{folder / 'meta.json'} does not list these shards, so they are left out:{listing(others, 3)}"
                )
            return [str(folder / name) for name in own]
    return None
