"""Finding the image that a table's cell names, though the table was made elsewhere."""

import os
import re
import unicodedata
from collections.abc import Sequence
from urllib.parse import unquote

from clipmill.errors import DamagedSampleError
from clipmill.sources.file_list import Blob, blob_on_disk
from clipmill.storage.files import entries_of
from clipmill.storage.service import Entry
from clipmill.storage.urls import is_url


class Locator:
    def __init__(self, roots: Sequence[str], root_flag: str = "--data-root") -> None:
        self._root_flag = root_flag
        self._roots = list(dict.fromkeys(roots))
        self._folders: dict[str, dict[str, Entry]] = {}
        self._moved_from: list[str] | None = None

    def __call__(self, cell: str) -> Blob:
        name = re.sub(r"^/(?=\w:)", "", unquote(cell[7:])) if cell.startswith("file://") else cell
        if is_url(name):
            if name.startswith(("s3:", "gs:", "az:")) and (blob := self._blob_at(name)):
                return blob
            cure = "download the pictures first, as img2dataset does" if name.startswith("http") else "nothing is there"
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
            except OSError:
                return {}
            self._folders[folder] = {_loose(e.name): e for e in entries} | {e.name: e for e in entries}
        return self._folders[folder]


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
