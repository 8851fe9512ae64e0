"""The files in a folder, or in tars that were made by hand, by name."""

import lzma
import os
import tarfile
import zlib
from collections.abc import Iterator

from clipmill.errors import InputError, first_line
from clipmill.shards import manifest
from clipmill.shards.index import MAX_MEMBER_BYTES
from clipmill.shards.tar import DamagedTarError, read_files, reader_of
from clipmill.sources.file_list import Blob, FileList, blob_on_disk
from clipmill.storage.files import entries_of, status_of
from clipmill.storage.urls import Place, place_of

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")


def is_content(name: str) -> bool:
    """Not what operating systems leave beside people's files."""
    return not name.startswith(".") and name.lower() not in _CLUTTER


def files_in_folder(folder: Place, ancestors: frozenset[Place] = frozenset()) -> Iterator[tuple[str, Blob | None]]:
    """Paths from the folder, in order; None for a broken link. Shards that were packed into it are passed over."""
    real = folder.resolve()
    if real in ancestors or (ancestors and is_packed(folder)):
        return
    for name, is_folder, status in entries_of(folder):
        if is_folder and is_content(name):
            for inner, blob in files_in_folder(folder / name, ancestors | {real}):
                yield f"{name}/{inner}", blob
        elif is_content(name):
            path = os.path.join(str(folder), name)
            yield name, Blob(path, 0, status.size) if status else blob_on_disk(path)


def is_packed(folder: Place) -> bool:
    return manifest.has_manifest(folder) or (folder / manifest.WORK_FOLDER).is_dir()


def files_in_tar(path: str, listing: FileList) -> Iterator[tuple[str, Blob | None]]:
    """Names are only ever labels here: nothing is extracted under them."""
    try:
        for name, blob in _members(path, listing):
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
            if parts and all(map(is_content, parts)):
                yield "/".join(parts), blob
    except DamagedTarError as error:
        raise InputError(f"{path} {error}. Restore it, or leave it out.") from None
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Restore it, or leave it out.") from None


def _members(path: str, listing: FileList) -> Iterator[tuple[str, Blob | None]]:
    is_plain = path.lower().endswith(".tar")
    if is_plain:
        with place_of(path).open("rb") as file:
            for _ in read_files(reader_of(file), status_of(path).size):
                pass  # this raises at damage, most of which `tarfile` would take for the end
    elif path.lower().endswith(".zst"):
        raise InputError(f"{path} is compressed with zstd, which clipmill does not read. Decompress it.")
    blobs: dict[str, Blob] = {}
    others = []
    with place_of(path).open("rb") as file, tarfile.open(fileobj=file) as archive:
        for member in archive:
            if member.isfile():
                # A member over the limit is refused by its size, and never read.
                in_place = (is_plain and not member.issparse()) or member.size > MAX_MEMBER_BYTES
                stream = None if in_place else archive.extractfile(member)
                blob = listing.hold(stream) if stream else Blob(path, member.offset_data, member.size)
                blobs[os.path.normpath(member.name)] = blob
                yield member.name, blob
            elif not member.isdir():
                others.append(member)
    for member in others:
        target = os.path.join(os.path.dirname(member.name), member.linkname) if member.issym() else member.linkname
        yield member.name, blobs.get(os.path.normpath(target))
