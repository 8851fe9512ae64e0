"""A loopback stand-in for the Hugging Face Hub, which serves a folder as one private data set."""

import hashlib
import json
import re
from contextlib import contextmanager
from urllib.parse import quote

from werkzeug.serving import make_server
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

from tests.support.proxy import running, serve_folder

REPOSITORY, TOKEN = "owner/pool", "hf_dummy"


@contextmanager
def serve_data_set(folder):
    """Yields the endpoint. As on the Hub, a download is redirected to another server."""

    def describe(path):
        common = {"path": str(path.relative_to(folder)), "type": "directory", "oid": "0" * 40}
        if path.is_dir():
            return common
        return common | {
            "type": "file",
            "size": path.stat().st_size,
            "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
        }

    @Request.application
    def hub(request):
        parts = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/(tree|resolve)/([^/]+)/?(.*)", request.path)
        if not parts or parts[1] != REPOSITORY or request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return Response(status=401, headers={"X-Error-Code": "RepoNotFound"})
        if parts[3] not in ("main", "v1"):
            return Response(status=404, headers={"X-Error-Code": "RevisionNotFound"})
        path = folder / parts[4]
        if not (path.is_dir() if parts[2] == "tree" else path.is_file()):
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        if parts[2] == "resolve":
            return redirect(f"{files}/{quote(parts[4])}")
        return Response(json.dumps(list(map(describe, path.iterdir()))), content_type="application/json")

    with serve_folder(folder) as files, running(make_server("127.0.0.1", 0, hub, threaded=True)) as endpoint:
        yield endpoint
