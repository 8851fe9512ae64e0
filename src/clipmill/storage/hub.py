"""Data sets on the Hugging Face Hub, read-only. huggingface_hub lists them, and knows the endpoint and the token."""

import os
import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote

from huggingface_hub import HfApi, errors, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers

from clipmill.errors import ClipmillError, InputError, first_line
from clipmill.storage.service import (
    TRANSIENT_STATUSES,
    Entry,
    Status,
    TransientError,
    UnreachableError,
    missing,
)
from clipmill.storage.web import Web

_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)")
_ACCESS = "Check its name and revision. For a private or gated one, accept its terms and run `hf auth login`"


class Hub(Web):
    """The Hub limits requests, so one listing answers all questions about a folder's files."""

    def __init__(self) -> None:
        super().__init__()
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        self._session.headers.update(build_hf_headers())  # requests drops the token on the way to another host
        self._folders: dict[str, dict[str, Entry]] = {}

    def status(self, url: str) -> Status:
        folder, name = posixpath.split(url)
        entry = self._listing(folder).get(name) if _parse(url)[2] else None
        if not entry or not entry.status:
            raise missing(url)
        return entry.status

    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        return (entry for name, entry in sorted(self._listing(folder.rstrip("/")).items()) if name > after)

    def chunks(self, url: str, start: int = 0, end: int | None = None, like: Status | None = None) -> Iterator[bytes]:
        if posixpath.dirname(url) in self._folders:
            self.status(url)
        return super().chunks(url, start, end, like and Status(like.size, 0))

    def request_bytes(self, url: str, start: int, end: int | None) -> tuple[Status, Iterator[bytes]]:
        repository, revision, path = _parse(url)
        address = hf_hub_url(repository, path, repo_type="dataset", revision=revision, endpoint=self._api.endpoint)
        try:
            status, body = super().request_bytes(address, start, end)
        except PermissionError:
            raise InputError(f"Cannot read {url}. {_ACCESS}.") from None
        return Status(status.size, 0), body  # a download's tag and time are those of whichever server gave it

    def _listing(self, folder: str) -> dict[str, Entry]:
        if folder not in self._folders:
            self._folders[folder] = {entry.name: entry for entry in self.retry(folder, lambda: self._list(folder))}
        return self._folders[folder]

    def _list(self, folder: str) -> list[Entry]:
        repository, revision, path = _parse(folder)
        try:
            found = list(self._api.list_repo_tree(repository, path or None, revision=revision, repo_type="dataset"))
        except errors.EntryNotFoundError:
            return []
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise InputError(f"Cannot find the dataset of {folder}. {_ACCESS}.") from None
        except errors.OfflineModeIsEnabled:
            raise InputError(f"Cannot read {folder} offline. Unset HF_HUB_OFFLINE.") from None
        except errors.HfHubHTTPError as error:
            if error.response.status_code in TRANSIENT_STATUSES:
                raise TransientError(f"HTTP {error.response.status_code}") from None
            raise ClipmillError(f"Cannot list {folder}: {first_line(error)}") from None
        except Exception as error:  # which library makes the requests depends on huggingface_hub's version
            if type(error).__module__.startswith(("httpx", "requests")):
                raise UnreachableError(first_line(error)) from None
            raise
        return [
            Entry(posixpath.basename(each.path), False, Status(each.size, 0, each.blob_id))
            if isinstance(each, RepoFile)
            else Entry(posixpath.basename(each.path), True)
            for each in found
        ]


def _parse(url: str) -> tuple[str, str | None, str]:
    """The repository, the revision and the path."""
    if not (parts := _ADDRESS.fullmatch(url)):
        raise InputError(f"{url} is not a dataset's address. Write hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    return parts[1], parts[2] and unquote(parts[2]), parts[3]
