"""A loopback stand-in for the part of Google Cloud Storage's JSON API that clipmill uses, with its preconditions."""

import base64
import hashlib
import itertools
import json
import re
import secrets
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

PAGE = 5


class Stored(NamedTuple):
    data: bytes
    generation: int
    updated: str


class GoogleBucket(ThreadingHTTPServer):
    """One bucket. `interfere(method, path, headers)` may wait, or give a status to send."""

    request_queue_size = 128
    name = "bucket"
    url = "gs://bucket"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads = {}, {}
        self.interfere = lambda method, path, headers: None
        self.lock = threading.RLock()
        self._generations = itertools.count(1_700_000_000_000_000)

    def put(self, key, data):
        with self.lock:
            self.objects[key] = Stored(data, next(self._generations), f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}.000Z")
        return f"{self.url}/{key}"

    def get(self, key):
        return self.objects[key].data

    def delete(self, key):
        del self.objects[key]

    def keys(self, prefix=""):
        with self.lock:
            return sorted(key.removeprefix(prefix) for key in self.objects if key.startswith(prefix))

    def handle_error(self, *_):
        """Clients get killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := self.server.interfere(self.command, self.path, self.headers):
            status, answer, headers = _error(refusal)
        else:
            with self.server.lock:
                status, answer, headers = self.route(body)
        answer = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(answer)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def route(self, body):
        address = urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        match = re.fullmatch(r"(/upload|/download)?/storage/v1/b/bucket/o(?:/(.+))?", address.path)
        if not match:
            return _error(404)
        if match[1] == "/upload":
            return self.upload(query, body)
        if not match[2]:
            return self.listing(query)
        key = unquote(match[2])
        if key not in self.server.objects:
            return _error(404)
        if not self.holds(query, key):
            return _error(412)
        if self.command == "DELETE":
            self.server.delete(key)
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, self.describe(key), {}
        data = self.server.get(key)
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if start >= len(data):
            return _error(416)
        return 206, data[start : last + 1], {"Content-Range": f"bytes {start}-{min(last, len(data) - 1)}/{len(data)}"}

    def holds(self, query, key):
        generation = self.server.objects[key].generation if key in self.server.objects else 0
        return int(query.get("ifGenerationMatch", generation)) == generation

    def upload(self, query, body):
        if "upload_id" in query:
            query, key = self.server.uploads[query["upload_id"]]  # all in one chunk, up to 100 MiB
        elif query["uploadType"] == "resumable":
            self.server.uploads[token := secrets.token_hex(8)] = query, json.loads(body)["name"]
            return 200, b"", {"Location": f"{self.server.endpoint}/upload/storage/v1/b/bucket/o?upload_id={token}"}
        else:
            _, metadata, media, _ = body.split(b"--" + self.headers.get_boundary().encode())
            key, body = json.loads(metadata.partition(b"\r\n\r\n")[2])["name"], media.partition(b"\r\n\r\n")[2][:-2]
        if not self.holds(query, key):
            return _error(412)
        self.server.put(key, body)
        return 200, self.describe(key), {}

    def listing(self, query):
        prefix = query.get("prefix", "")
        names = sorted({prefix + "".join(rest.partition("/")[:2]) for rest in self.server.keys(prefix)})
        names = [name for name in names if name > query.get("pageToken", "")]
        page = names[:PAGE]
        folders = [name for name in page if name.endswith("/") and name != prefix]
        answer = {"items": [self.describe(name) for name in page if name not in folders], "prefixes": folders}
        return 200, answer | ({"nextPageToken": page[-1]} if names[PAGE:] else {}), {}

    def describe(self, key):
        data, generation, updated = self.server.objects[key]
        digests = {"md5Hash": hashlib.md5(data).digest(), "crc32c": google_crc32c.Checksum(data).digest()}
        fields = {"name": key, "size": str(len(data)), "generation": str(generation), "updated": updated}
        return fields | {name: base64.b64encode(digest).decode() for name, digest in digests.items()}


def _error(status):
    return status, {"error": {"code": status, "message": "refused"}}, {"Content-Type": "application/json"}
