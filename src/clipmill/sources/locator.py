"""Finding the image that a table's cell names, though the table was made elsewhere."""

import copy
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Self
from urllib.parse import unquote

from clipmill.errors import DamagedSampleError
from clipmill.sources.file_list import Blob, blob_on_disk, is_image_name
from clipmill.storage.files import entries_of
from clipmill.storage.service import Entry
from clipmill.storage.urls import is_url


class Locator:
    def __init__(self, roots: Sequence[str], root_flag: str = "--data-root") -> None:
        self._root_flag = root_flag
        self._roots = list(dict.fromkeys(roots))
        self._folders: dict[str, dict[str, Entry]] = {}
        self._stems: dict[str, dict[str, list[str]]] = {}
        self._subfolders: dict[str, list[str]] = {}
        self._moved_from: list[str] | None = None

    def under(self, roots: Sequence[str]) -> Self:
        """A fresh one, which need not list again the folders that this one has."""
        other = copy.copy(self)
        other._roots, other._moved_from = list(dict.fromkeys(roots)), None
        return other

    def folders_in(self, folder: str) -> list[str]:
        if folder not in self._subfolders:
            self._subfolders[folder] = sorted({e.name for e in self._entries(folder).values() if e.is_folder})
        return self._subfolders[folder]

    def __call__(self, cell: str) -> Blob:
        name = re.sub(r"^/(?=\w:)", "", unquote(cell[7:])) if cell.startswith("file://") else cell
        if is_url(name):
            if name.startswith(("s3:", "gs:", "az:", "hf:")) and (blob := self._blob_at(name)):
                return blob
            cure = "download the images first, as img2dataset does" if name.startswith("http") else "nothing is there"
            raise DamagedSampleError(f"{cell[:200]} is a URL: {cure}")
        if "\0" not in name:
            for root in self._roots:
                if blob := self._blob_at(os.path.join(root, os.path.expanduser(name))):
                    # One root serves the whole table, or a namesake under another could stand in.
                    if not os.path.isabs(os.path.expanduser(name)):
                        self._roots = [root]
                    return blob
            parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
            if blob := self._find_moved(parts) if re.match(r"\w:|[/\\]", name) else self._find(parts):
                return blob
            if parts and not is_image_name(name) and (blob := self._find_by_stem(parts)):
                return blob
        cure = f"{self._root_flag} says where to look"
        raise DamagedSampleError(f"there is no file {cell[:200]} under {self._roots[0]}; {cure}")

    def _find_moved(self, parts: list[str]) -> Blob | None:
        """An absolute path of another machine. All must have lost one prefix, or a namesake could stand in."""
        for cut in range(1, len(parts)):
            if self._moved_from in (None, parts[:cut]) and (blob := self._find(parts[cut:])):
                self._moved_from = parts[:cut]
                return blob
        return None

    def _find(self, parts: list[str]) -> Blob | None:
        """As Windows and macOS would: whatever the case, and however accents are composed."""
        for root in self._roots:
            path = root
            for part in parts:
                exists = os.path.exists(os.path.join(path, part))
                entry = None if exists else self._entries(path).get(part) or self._entries(path).get(_loose(part))
                if part == ".." and is_url(path):
                    path = os.path.dirname(path)
                else:
                    path = os.path.join(path, entry.name if entry else part)
            if blob := self._blob_at(path):
                self._roots = [root]
                return blob
        return None

    def _find_by_stem(self, parts: list[str]) -> Blob | None:
        """An id, or a name without its extension."""
        for root in self._roots:
            folder = os.path.join(root, *parts[:-1])
            if folder not in self._stems:
                self._stems[folder] = defaultdict(list)
                for name in sorted(filter(is_image_name, {entry.name for entry in self._entries(folder).values()})):
                    self._stems[folder][_as_id(name.rpartition(".")[0])].append(name)
            alike = self._stems[folder].get(_as_id(parts[-1]), [])
            names = [name for name in alike if name.rpartition(".")[0] == parts[-1]] or alike
            if len(names) > 1:
                raise DamagedSampleError(f"{parts[-1]} could be {names[0]} or {names[1]}; give its whole name")
            if names and (blob := self._blob_at(os.path.join(folder, names[0]))):
                self._roots = [root]
                return blob
        return None

    def _blob_at(self, path: str) -> Blob | None:
        if not is_url(path):
            return blob_on_disk(path)
        folder, name = os.path.split(path)
        entry = None if re.search(r"/\.\.?/|\\", path) else self._entries(folder).get(name)
        return Blob(path, 0, entry.status.size) if entry and entry.status and entry.name == name else None

    def _entries(self, folder: str) -> dict[str, Entry]:
        """By their own names and their loose ones."""
        if folder not in self._folders:
            try:
                entries = entries_of(folder)
            except (OSError, ValueError):
                return {}
            self._folders[folder] = {_loose(e.name): e for e in entries} | {e.name: e for e in entries}
        return self._folders[folder]


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _as_id(stem: str) -> str:
    """Spreadsheets drop a number's leading zeros, and may add a fraction."""
    number = re.fullmatch(r"0*(\d+)(\.0+)?", stem)
    return number[1] if number else _loose(stem)
