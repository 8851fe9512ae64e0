"""Web servers: read-only, and without listings."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime

import requests
import urllib3

from clipmill.errors import ClipmillError, InputError, first_line
from clipmill.storage.service import (
    CHUNK_BYTES,
    REQUESTS_IN_FLIGHT,
    TRANSIENT_STATUSES,
    Entry,
    Service,
    Status,
    TransientError,
    UnreachableError,
    forbidden,
    missing,
)


class Web(Service):
    def __init__(self) -> None:
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=4 * REQUESTS_IN_FLIGHT))

    def status(self, url: str) -> Status:
        def attempt() -> Status:
            with self._get(url, "bytes=0-0") as answer:
                return _status(url, answer)

        return self.retry(url, attempt)

    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        raise OSError(errno.ENOTSUP, "A web server cannot be listed; name the shards, as in {000..099}.tar", folder)

    def request_bytes(self, url: str, start: int, end: int | None) -> tuple[Status, Iterator[bytes]]:
        answer = self._get(url, f"bytes={start}-{'' if end is None else end - 1}")
        status = _status(url, answer)
        if answer.status_code == 200 and end is not None and end < status.size:
            answer.close()
            raise InputError(f"The server of {url} does not serve byte ranges. Pass --stream to read shards whole.")

        def body() -> Iterator[bytes]:
            unwanted = start if answer.status_code == 200 else 0
            with _explained(url), answer:
                while answer.ok and (chunk := answer.raw.read(CHUNK_BYTES)):
                    if len(chunk) > unwanted:
                        yield chunk[unwanted:]
                    unwanted = max(0, unwanted - len(chunk))

        return status, body()

    def _get(self, url: str, span: str) -> requests.Response:
        with _explained(url):
            headers = {"Range": span, "Accept-Encoding": "identity"}
            answer = self._session.get(url, headers=headers, stream=True, timeout=(10, 60))
        code = answer.status_code
        if code in (200, 206, 416):
            return answer
        answer.close()
        if code in TRANSIENT_STATUSES:
            raise TransientError(f"HTTP {code}")
        by_code = {401: forbidden(url), 403: forbidden(url), 404: missing(url), 410: missing(url)}
        raise by_code.get(code) or ClipmillError(f"{url} answered HTTP {code} {answer.reason}.")


def _status(url: str, answer: requests.Response) -> Status:
    headers, modified = answer.headers, 0
    stated = re.search(r"\d+$", headers.get("Content-Length" if answer.status_code == 200 else "Content-Range", ""))
    if not stated:
        raise InputError(f"The server of {url} does not state its size. Read it by a command: 'pipe:curl -fsL URL'.")
    with suppress(ValueError):
        modified = int(parsedate_to_datetime(headers.get("Last-Modified", "")).timestamp()) * 10**9
    return Status(int(stated[0]), modified, headers.get("ETag") or headers.get("Last-Modified") or "unknown")


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except requests.ConnectionError as error:
        raise UnreachableError(first_line(error)) from None
    except (requests.Timeout, urllib3.exceptions.HTTPError, ConnectionError) as error:
        raise TransientError(first_line(error)) from None
    except requests.RequestException as error:
        raise InputError(f"Cannot read {url}: {first_line(error)}") from None
