"""Throw-away S3 servers on loopback, for tests and benchmarks. Their keys are the environment's."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests


@contextmanager
def s3_server(kind: str, folder: Path) -> Iterator[str]:
    """Yields the endpoint of a `moto` or `minio` server."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    commands = {
        "moto": [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        "minio": ["minio", "server", f"--address=127.0.0.1:{port}", f"--certs-dir={folder}/certs", f"{folder}/data"],
    }
    settings = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off") | {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }

    def is_ready() -> bool:
        try:
            return requests.get(endpoint + ("/minio/health/cluster" if kind == "minio" else ""), timeout=30).ok
        except requests.ConnectionError:
            return False

    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(commands[kind], stdout=log, stderr=log, env=os.environ | settings) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)
            yield endpoint
        finally:
            server.kill()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
