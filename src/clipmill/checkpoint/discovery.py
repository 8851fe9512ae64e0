"""Finding, verifying and opening checkpoints. Every rank of the given world takes part, and nothing is changed."""

import pickle
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from clipmill.checkpoint.checksum import check_seal, have_same_seal
from clipmill.checkpoint.contents import FORMAT_VERSION, Checkpoint
from clipmill.checkpoint.download import LocalCopy, fetch, reading
from clipmill.checkpoint.sharded import FOLDER_VERSION, HEAD, damaged_file
from clipmill.checkpoint.store import LATEST, CheckpointStore, head_of
from clipmill.contracts import Json
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.storage.urls import Place
from clipmill.terminal import log

ALONE = World(torch.device("cpu"))
_UNSEALED = "it is truncated, or was not written by clipmill"


def open_newest(stores: Sequence[CheckpointStore], world: World, *, to_resume: bool = True) -> Checkpoint | None:
    """The newest sound one, from the first store that has it. None only if there are no checkpoints at all."""
    for path in world.on_main(lambda: _candidates(stores)):
        local, damage = _examine(path, world, to_resume)
        if damage:
            log.warning(f"{path} is damaged ({damage}); looking for an earlier checkpoint.")
        elif (checkpoint := _open(path, local, world)).can_resume or not to_resume:
            return checkpoint
    if used := world.on_main(lambda: [str(store.folder) for store in stores if store.has_been_used()]):
        raise InputError(
            f"{used[0]} had checkpoints, but no intact one is left. Restore one, or start a new run with another "
            "--name."
        )
    return None


def open_named(path: Place, world: World, *, to_resume: bool = True) -> Checkpoint | None:
    """What the user named. None means that it is not ours: bare weights, perhaps."""
    world.on_main(lambda: _require_present(path))
    local, damage = _examine(path, world, to_resume)
    if damage == _UNSEALED and local.path.is_file():
        if not any(world.on_all(lambda: local.is_keeper and _is_saved_again(path, local.path))):
            return None
        log.warning(f"{path} was saved again by another program, so only its ZIP checksums could be checked.")
    elif damage:
        raise InputError(f"{path} is damaged: {damage}. Use an earlier checkpoint.")
    checkpoint = _open(path, local, world)
    if to_resume and not checkpoint.can_resume and (folder := world.on_main(lambda: _folder_of(checkpoint))):
        return open_named(folder, world)
    return replace(checkpoint, path=path.resolve())


def is_checkpoint_folder(path: Place) -> bool:
    return (path / HEAD).is_file() or bool(re.fullmatch(r"step_\d+\.pt", path.name))


def damage_in(path: Path) -> str | None:
    """What is wrong with a file, or with any file of a folder."""
    head = head_of(path)
    if not head.is_file():
        return f"it has no {HEAD}" if path.is_dir() else "it is missing"
    seal = check_seal(Path(str(head)))
    if seal != "sound":
        return "its checksum does not match" if seal == "broken" else _UNSEALED
    if path.is_dir() and (name := damaged_file(path, _contents(path, path).get("folder", {"sha256": {}}))):
        return f"{name} is missing, or its checksum does not match"
    return None


def _candidates(stores: Sequence[CheckpointStore]) -> list[Place]:
    saved = [(step, store.path_of(step)) for store in stores for step in store.steps()]
    copies = [store.folder / LATEST for store in stores if store.latest_is_a_copy()]  # perhaps all that was kept
    return [path for _, path in sorted(saved, key=lambda pair: -pair[0])] + copies


def _require_present(path: Place) -> None:
    with reading(path):
        if not (path.is_file() or (path.is_dir() and is_checkpoint_folder(path))):
            raise InputError(f"There is no checkpoint at {path}. They are in <output-dir>/<name>/checkpoints.")


def _examine(path: Place, world: World, to_resume: bool) -> tuple[LocalCopy, str | None]:
    local = fetch(path if to_resume else world.on_main(lambda: head_of(path)), world)

    def check() -> str | None:
        with reading(path):
            return damage_in(local.path) if local.is_keeper else None

    return local, next(filter(None, world.on_all(check)), None)


def _open(path: Place, local: LocalCopy, world: World) -> Checkpoint:
    contents: Json = {}

    def read() -> None:
        with reading(path, "Every node must see the run folder: put it on a shared disk or in a bucket"):
            contents.update(_contents(path, local.path))

    world.on_all(read)
    return Checkpoint(path, contents, local)


def _contents(path: Place, local: Path) -> Json:
    contents = _load(head_of(local))
    folder_version = contents.get("folder", {}).get("format", 0)
    for version, known in ((contents["clipmill_format"], FORMAT_VERSION), (folder_version, FOLDER_VERSION)):
        if version > known:
            raise InputError(f"{path} has format {version}, from a newer clipmill. Upgrade to read it.")
    return contents


def _is_saved_again(path: Place, local: Path) -> bool:
    try:
        with zipfile.ZipFile(local) as archive:
            if archive.testzip() is not None:
                raise InputError(f"{path} is damaged: its checksum does not match. Use an earlier checkpoint.")
        contents = _load(local)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError):
        return False  # the reader of weights gives the reason
    return isinstance(contents, dict) and "clipmill_format" in contents


def _folder_of(weights: Checkpoint) -> Place | None:
    """The sharded checkpoint whose head this is, or is a copy of."""
    parent = weights.path.parent
    folders = (parent, CheckpointStore(parent).path_of(weights.step))
    return next((folder for folder in folders if have_same_seal(folder / HEAD, weights.local.path)), None)


def _load(path: Place) -> Json:
    return torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
