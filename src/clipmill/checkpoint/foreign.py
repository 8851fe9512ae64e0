"""Recognising the checkpoints of other trainers in a run folder."""

import re

from clipmill.checkpoint.store import LATEST, CheckpointStore, is_another_programs
from clipmill.storage.files import entries_of
from clipmill.storage.urls import Place

# The names of open_clip's, Lightning's and transformers' trainers.
_NUMBERED = re.compile(r"(epoch|checkpoint)[-_=]\d+.*")
_WEIGHTS = re.compile(r"[^.].*\.(pt|pth|ckpt|bin|safetensors)")


def foreign_checkpoints(store: CheckpointStore) -> list[Place]:
    """The oldest first, going by their numbers. Nothing if a run of ours has saved there."""
    if store.steps():
        return []
    latest = store.folder / LATEST
    if store.has_been_used() and not (store.latest_is_a_copy() and is_another_programs(latest)):
        return []
    found = [path for path in _inside(store.folder) if _WEIGHTS.fullmatch(path.name) or _NUMBERED.fullmatch(path.name)]
    found += [path for path in _inside(store.folder.parent) if _NUMBERED.fullmatch(path.name)]
    return sorted(found, key=lambda path: (path.name == LATEST, list(map(int, re.findall(r"\d+", path.name)))))


def _inside(folder: Place) -> list[Place]:
    paths = (folder / entry.name for entry in entries_of(folder)) if folder.is_dir() else ()
    return [path for path in paths if not path.name.startswith("step_") and path.exists()]
