"""A checkpoint that is a folder: the optimizer's moments in torch.distributed.checkpoint's files, and a head.

The head is a sealed file with all the rest, the whole weights included, and the checksums of the other files.
"""

import hashlib
import io
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem

from clipmill.checkpoint.checksum import hashing
from clipmill.contracts import Json
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.storage.files import publish
from clipmill.storage.urls import Place

FOLDER_VERSION = 1
HEAD = "weights.pt"
Moments = dict[str, dict[str, Tensor]]  # by parameter, then by kind

_METADATA = ".metadata"
_METADATA_MAY_NAME = {
    "torch": {"Size", "float32", "float64", "float16", "bfloat16", "int64"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    },
}

# It warns of a single process even when told that there is one.
warnings.filterwarnings("ignore", "torch.distributed is (disabled, )?unavailable")


def write_moments(moments: Moments, folder: Place, world: World) -> Json:
    """Every rank calls this, and writes its part. Returns what the head must say of the files."""
    writer = _Writer(folder)
    flat = {f"{name}/{kind}": moment for name, each in moments.items() for kind, moment in each.items()}
    try:
        dcp.save(flat, storage_writer=writer, process_group=world.host_group, no_dist=not world.is_distributed)
    except dcp.CheckpointException as error:  # every rank gets the failures of all
        raise next(iter(error.failures.values()))[0] from None
    digests = {name: digest for share in world.gather(writer.files.digests) for name, digest in share.items()}
    return {"format": FOLDER_VERSION, "sha256": digests}


def damaged_file(folder: Path, description: Json) -> str | None:
    """The name of a file that is missing, or not as the head describes it."""

    def digest_of(name: str) -> str | None:
        with suppress(FileNotFoundError), open(folder / Path(name).name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return None

    return next((name for name, digest in description["sha256"].items() if digest_of(name) != digest), None)


def read_moments(folder: Path, parameters: Mapping[str, Tensor]) -> Moments:
    """Each laid out like its parameter. A rank reads only what it holds, and needs no other rank."""
    reader = _Reader(folder)
    flat: dict[str, Tensor] = {}
    moments: Moments = {}
    for key, stored in reader.read_metadata().state_dict_metadata.items():
        name, _, kind = key.rpartition("/")
        if (like := parameters.get(name)) is None:  # the model has lost it on the way
            continue
        assert isinstance(stored, dcp.TensorStorageMetadata)
        if stored.size == like.shape:
            flat[key] = torch.zeros_like(like, dtype=stored.properties.dtype)
        else:  # a count of steps
            flat[key] = torch.zeros(stored.size, dtype=stored.properties.dtype, device=like.device)
        moments.setdefault(name, {})[kind] = flat[key]
    dcp.load(flat, storage_reader=reader, no_dist=True)
    return moments


class _PublishedFiles(FileSystem):
    """Sends the writer's files to a folder on disk or in a bucket, where each appears whole by itself."""

    def __init__(self, folder: Place) -> None:
        self.digests: dict[str, str] = {}
        self._folder = folder

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        name = Path(path).name.removesuffix(".tmp")
        with publish(self._folder / name) as file, hashing(file) as writer:
            yield cast(io.IOBase, writer)
        self.digests[name] = writer.digest.hexdigest()

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """The store has made it."""

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        """It has its final name already."""


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Place) -> None:
        super().__init__(folder.name, sync_files=False, per_thread_copy_ahead=0)
        self.fs = self.files = _PublishedFiles(folder)

    def storage_meta(self) -> None:
        """It would pickle a path."""


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: object, **__: object) -> dcp.Metadata:
        path = Path(self.path, _METADATA)
        with open(path, "rb") as file:
            try:
                return _MetadataUnpickler(file).load()
            except pickle.UnpicklingError as error:
                raise InputError(f"{path} is not plain metadata ({error}), and other pickles can run code.") from None


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if name not in _METADATA_MAY_NAME.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)
