"""botocore's real chain of credentials, with a container endpoint and an S3 that the test controls."""

import json
import re
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.utils import ContainerMetadataFetcher

from clipmill.errors import ClipmillError, InputError
from clipmill.parallel import map_in_order
from clipmill.storage import files
from clipmill.storage.urls import Url
from tests.support.nowhere import NOWHERE
from tests.support.proxy import running

FILE = Url("s3://bucket/file")


class Issuer(ThreadingHTTPServer):
    """Issues the keys key-1, key-2 and so on, and serves every object as the key that asked for it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.issued = 0
        self.refusals = []
        self.expired = set()
        self.lifetime = timedelta(hours=6)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.issue() if self.path == "/credentials" else self.serve()
        self.send_response_only(status)
        for header in {"Content-Length": len(body), "ETag": '"1"', "Last-Modified": self.date_time_string(0)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def issue(self):
        if self.server.refusals:
            return self.server.refusals.pop(0), "no"
        self.server.issued += 1
        keys = {"AccessKeyId": f"key-{self.server.issued}", "SecretAccessKey": "dummy", "Token": "dummy"}
        return 200, json.dumps(keys | {"Expiration": (datetime.now(UTC) + self.server.lifetime).isoformat()})

    def serve(self):
        key = re.search("Credential=(.*?)/", self.headers["Authorization"])[1]
        return (400, "<Error><Code>ExpiredToken</Code></Error>") if key in self.server.expired else (200, key)


@pytest.fixture
def issuer(monkeypatch):
    with running(server := Issuer()) as endpoint:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{endpoint}/credentials")
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "20")
        monkeypatch.setattr(ContainerMetadataFetcher, "SLEEP_TIME", 0)
        monkeypatch.setattr("clipmill.storage.s3_credentials._SECONDS_BETWEEN_SEARCHES", 0.05)
        yield server


def read_in_forks(count):
    return list(map_in_order(lambda _: FILE.read_text(), range(count), count))


@pytest.mark.parametrize("status", [429, 503])
def test_throttling_of_the_first_fetch_is_retried(issuer, status):
    issuer.refusals = [status] * 7
    assert FILE.read_text() == "key-1"


def test_a_refusal_of_the_first_fetch_is_wrong_settings(issuer):
    issuer.refusals = [403] * 9
    with pytest.raises(InputError, match=r"AWS settings are wrong.*403"):
        FILE.read_text()


def test_an_endpoint_that_is_down_at_first_is_not_wrong_settings(issuer, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{NOWHERE}/credentials")
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "0.1")
    with pytest.raises(ClipmillError, match="credentials") as caught:
        FILE.read_text()
    assert caught.value.exit_code == 1


@pytest.mark.parametrize("read", [Url.read_bytes, files.read_small])
def test_an_expired_token_is_replaced_once_the_endpoint_is_back(issuer, read):
    assert read(FILE) == b"key-1"
    issuer.expired, issuer.refusals = {"key-1"}, [429] * 3 + [403] * 3
    assert read(FILE) == b"key-2"


def test_an_endpoint_that_stays_down_gives_the_exit_code_that_is_requeued(issuer, monkeypatch):
    FILE.read_text()
    issuer.expired, issuer.refusals = {"key-1"}, [429] * 1000
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "0.3")
    with pytest.raises(ClipmillError, match="has failed for") as caught:
        FILE.read_text()
    assert caught.value.exit_code == 1


def test_forked_workers_sign_with_the_keys_of_their_parent(issuer):
    FILE.read_text()
    assert read_in_forks(2) == ["key-1"] * 2
    assert issuer.issued == 1


def test_forked_workers_refresh_keys_that_are_due_and_keep_them_if_they_cannot(issuer):
    issuer.lifetime = timedelta(minutes=3)
    parents = FILE.read_text()
    issuer.lifetime, issuer.refusals = timedelta(hours=6), [429] * 1000
    assert read_in_forks(2) == [parents] * 2
    issuer.refusals = []
    assert parents not in read_in_forks(2)


def test_a_credentials_file_is_read_again_when_its_token_has_expired(issuer, monkeypatch, tmp_path):
    def write(key):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    write("older")
    issuer.expired = {"older"}
    with pytest.raises(InputError, match="refused the credentials"):  # they have never worked
        FILE.read_text()
    issuer.expired = set()
    FILE.read_text()
    write("newer")
    issuer.expired = {"older"}
    assert FILE.read_text() == "newer"
