"""Checks that a node reaches the data and the run folder."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError, listing
from clipmill.options.import_paths import DATASET
from clipmill.parallel import map_in_threads
from clipmill.run.doctor.results import Finding
from clipmill.run.folder import RunFolder
from clipmill.run.memory_estimate import GIB
from clipmill.shards.patterns import PIPE, find_shards
from clipmill.sources.autodetect import holds_shards
from clipmill.sources.records import Team
from clipmill.sources.table_files import tables_at
from clipmill.storage.files import entries_of, publish_text, read_ranges, read_small, threads_for
from clipmill.storage.urls import Place, place_of

DATA_CURE = "Every node must be able to read the data: check the path, its mount or the bucket's credentials."
FOLDER_CURE = "Give an --output-dir that every node can read and write: on a shared disk, or in a bucket."
# A trial run leaves these out, so only their presence is checked.
EVALUATION_DATA = ("val_data", "zeroshot_data", "imagenet_val", "imagenet_v2")
OF_THE_WHOLE_DATA = ("subset", "teacher_embeddings")
_MOST_SHARDS_TRIED = 64
_MOST_SHARDS_OPENED = 4


def check_data(config: TrainConfig) -> Finding:
    """Reads the first bytes of shards from all over each source."""
    tried, faults = 0, list[str]()
    for name in (config.train_data or "").split("::"):
        if name.startswith(PIPE) or not (shards := _shards_of(name)):
            _reach(name)
            continue
        count = min(len(shards), _MOST_SHARDS_TRIED)
        chosen = [shards[number * (len(shards) - 1) // max(1, count - 1)] for number in range(count)]
        faults += filter(None, map_in_threads(_fault_of, chosen, threads_for(name)))
        tried += count
    for option in (*EVALUATION_DATA, *OF_THE_WHOLE_DATA):
        value = getattr(config, option, None) or ()
        for name in filter(None, value.split("::") if isinstance(value, str) else value):
            _reach(name)
    if faults:
        text = f"{len(faults)} of {tried} shards tried cannot be read:{listing(faults, 3)}"
        return Finding("warning" if config.allow_damaged_shards else "failed", text)
    return Finding("ok", f"every node can read it ({tried} shard(s) tried)" if tried else "every node can read it")


def with_little_data(config: TrainConfig, team: Team) -> TrainConfig:
    """A source of many shards is cut down to one, since to index or count them all could take hours."""
    little = team.on_main(lambda: "::".join(map(_little_of, (config.train_data or "").split("::"))))
    if little == config.train_data:
        return config
    fields = type(config).model_fields
    unset = {option: fields[option].default for option in OF_THE_WHOLE_DATA if option in fields}
    return config.model_copy(update=unset | {"train_data": little})


class FolderProbe:
    """Hidden files in or above the run folder. It is neither created nor locked, since a run may be using it."""

    def __init__(self, folder: RunFolder, token: str, rank: int) -> None:
        self._folder, self._token, self._rank = folder, token, rank

    def write(self) -> Finding:
        for home in self._folder.homes:
            try:
                publish_text(self._file_in(home, self._rank), self._token)
            except OSError as error:
                return Finding("failed", f"cannot write to {home}: {error.strerror}")
        return Finding("ok", "it is writable")

    def read(self, checkpoint_bytes: int) -> Finding:
        """Once every node has written."""
        for home in self._folder.homes:
            try:
                read_small(self._file_in(home, 0))
            except OSError as error:
                return Finding("failed", f"cannot read what rank 0 wrote for {home}: {error.strerror}")
        path, text = self._folder.path, f"every node can read and write {' and '.join(map(str, self._folder.homes))}"
        if not isinstance(path, Path):
            return Finding("ok", text)
        free = shutil.disk_usage(str(self._file_in(path, 0).parent)).free
        if free < checkpoint_bytes:
            text = f"{path} has {free / GIB:.3g} GiB free, and a checkpoint takes about {checkpoint_bytes / GIB:.3g}"
            return Finding("failed", text, "Free some space, or give another --output-dir.")
        return Finding("ok", f"{text} ({free / GIB:,.0f} GiB free)", figures={"free_gib": free / GIB})

    def remove(self) -> Finding:
        for home in self._folder.homes:
            file = self._file_in(home, self._rank)
            try:
                with suppress(FileNotFoundError, NotADirectoryError):
                    file.unlink()
            except OSError as error:
                cure = "Allow deleting there, which old checkpoints need too."
                return Finding("failed", f"cannot delete {file}: {error.strerror}", cure)
        return Finding("ok", "it is clean")

    def _file_in(self, home: Place, rank: int) -> Place:
        if isinstance(home, Path):
            home = next(folder for folder in (home, *home.parents) if folder.exists())
        return home / f".clipmill-doctor-{self._token}-{rank}"


def _little_of(name: str) -> str:
    if len(shards := _shards_of(name)) <= _MOST_SHARDS_OPENED:
        return name
    readable = (shard for shard in shards[:_MOST_SHARDS_TRIED] if shard.startswith(PIPE) or not _fault_of(shard))
    return next(readable, shards[0])


def _shards_of(name: str) -> Sequence[str]:
    """Empty for a source of another kind."""
    try:
        is_sharded = holds_shards(name)
    except InputError:  # a kind that only its recipe knows
        return []
    return find_shards(name, compressed=True, commands=True) if is_sharded else []


def _reach(name: str) -> None:
    if name.startswith((DATASET, PIPE)):
        return
    if place_of(name).is_file():
        if fault := _fault_of(name):
            raise InputError(fault)
    elif place_of(name).is_dir():
        entries_of(name)
    elif not tables_at(name):
        try:
            find_shards(name, compressed=True)
        except InputError:
            raise InputError(f"there is nothing at {name}") from None


def _fault_of(file: str) -> str | None:
    try:
        return None if read_ranges(file, [(0, 512)])[0] else f"{file} is empty"
    except OSError as error:
        return f"{file}: {error.strerror}"
