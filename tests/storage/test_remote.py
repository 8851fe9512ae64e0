import os
import random
import signal
import time
from contextlib import nullcontext
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clipmill.errors import ClipmillError, InputError
from clipmill.liveness import Counter, counted_in
from clipmill.storage import files, lease, s3
from clipmill.storage.lock import exclusive_use
from clipmill.storage.service import ChangedError
from clipmill.storage.urls import Url
from tests.support.processes import Job

DATA = random.Random(0).randbytes(700_000)
BOTH_SERVERS = pytest.mark.parametrize("server", ["moto", pytest.param("minio", marks=pytest.mark.minio)])


@BOTH_SERVERS
def test_ranges_survive_throttling_and_cuts_and_no_byte_comes_twice(bucket, proxy, server):
    url, proxy.throttle, proxy.cut = bucket.put("a b+c/ü.bin", DATA), 0.3, 0.5
    spans = [(start, start + 50_000) for start in range(0, len(DATA), 50_000)]
    assert b"".join(files.read_ranges(url, spans)) == DATA
    assert proxy.count("cut") > 3
    assert proxy.count("refused") > 3
    assert sum(size for *_, outcome, size in proxy.requests if outcome != "refused") == len(DATA)
    assert files.read_ranges(url, [(699_990, 800_000), (800_000, 800_001), (5, 5)]) == [DATA[-10:], b"", b""]
    assert files.open_stream(url).read() == DATA
    assert Url(bucket.put("empty", b"")).read_bytes() == b""


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 750_000), st.integers(0, 200_000)), max_size=6))
def test_a_remote_file_seeks_and_reads_as_bytes_slice(bucket, reads):
    with Url(bucket.put("file", DATA)).open("rb") as file:
        for start, size in reads:
            file.seek(start)
            assert file.read(size) == DATA[start : start + size]


def test_the_retries_of_an_upload_count_as_its_callers_progress(bucket, proxy):
    """Or `--rank-timeout` would end a save that is riding out an outage."""
    progress, seen = Counter(), []

    def refuse_twice(*_):
        seen.append(progress.value)
        return 503 if len(seen) < 3 else None

    proxy.interfere = refuse_twice
    with counted_in(progress):
        files.publish_text(Url(bucket.url) / "file", "text")
    assert seen[0] < seen[1] < seen[2]


@BOTH_SERVERS
def test_an_upload_in_parts_appears_whole_or_not_at_all(bucket, proxy, server, monkeypatch, tmp_path):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(s3, "_COPIED_PART_BYTES", 5 << 20)
    folder, proxy.throttle, proxy.cut = Url(bucket.url), 0.2, 0.2
    with pytest.raises(KeyError), files.publish(folder / "dropped") as file:
        file.write(DATA * 9)
        raise KeyError
    with files.publish(folder / "whole") as file:
        file.writelines([DATA * 9, DATA * 7])
        assert bucket.keys() == []
    files.publish_link(folder / "copy", folder / "whole")
    files.publish_copy(folder / "copy", tmp_path / "copy")
    assert bucket.keys() == ["copy", "whole"]
    assert bucket.get("whole") == (tmp_path / "copy").read_bytes() == DATA * 16


@BOTH_SERVERS
def test_a_part_that_is_refused_fails_the_upload_and_leaves_no_parts(bucket, proxy, server, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    proxy.interfere = lambda method, path: 403 if "partNumber=2" in path else None
    with pytest.raises(PermissionError), files.publish(Url(bucket.url) / "file") as file:
        file.writelines([DATA] * 100)
    assert bucket.keys() == []
    assert "Uploads" not in bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix="file")


@pytest.mark.parametrize("was_completed", [True, False])
def test_a_lost_answer_to_the_completion_is_told_from_a_lost_upload(bucket, monkeypatch, was_completed):
    def call(service, operation, url, real=s3.S3.call, **arguments):
        if operation != "complete_multipart_upload":
            return real(service, operation, url, **arguments)
        if was_completed:
            real(service, operation, url, **arguments)
        raise FileNotFoundError

    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(s3.S3, "call", call)
    url = Url(bucket.put("file", b"older"))
    with nullcontext() if was_completed else pytest.raises(FileNotFoundError), files.publish(url) as file:
        file.write(DATA * 9)
    assert bucket.get("file") == (DATA * 9 if was_completed else b"older")


def test_listings_are_paged(bucket, proxy, monkeypatch):
    names = [bucket.put(f"pool/{number:03}.tar", b"x" * number) for number in range(25)]
    bucket.put("pool/inner/a", b"")
    call = s3.S3.call
    monkeypatch.setattr(s3.S3, "call", lambda *arguments, **more: call(*arguments, **more, MaxKeys=7))
    assert [entry.name for entry in files.entries_of(f"{bucket.url}/pool")] == [*map(os.path.basename, names), "inner"]
    proxy.requests.clear()
    assert [status.size for status in files.statuses_of(names[9:22])] == list(range(9, 22))
    assert len(proxy.requests) == 2


def test_an_object_that_is_replaced_is_noticed(bucket):
    url = bucket.put("file", DATA)
    before = files.status_of(url)
    bucket.put("file", DATA[::-1])
    with pytest.raises(ChangedError):
        files.read_ranges(url, [(0, 10)], before)


@pytest.mark.minio
@pytest.mark.parametrize("ask", [files.status_of, files.entries_of, lambda url: files.publish_text(Url(url), "x")])
def test_wrong_credentials_and_a_missing_bucket_fail_at_once(bucket, proxy, monkeypatch, ask):
    with pytest.raises(InputError, match=r"bucket of s3://no-such-bucket/a.* does not exist"):
        ask("s3://no-such-bucket/a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(InputError, match=r"refused the credentials.*AWS_SECRET_ACCESS_KEY"):
        ask(f"{bucket.url}/a")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(InputError, match="no AWS credentials"):
        ask(f"{bucket.url}/a")
    assert len(proxy.requests) == 2


def test_a_service_that_stays_down_is_an_error_and_never_an_absence(bucket, proxy, monkeypatch):
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "0.2")
    proxy.throttle = 1
    for ask in (Url.exists, Url.read_bytes, files.entries_of, lambda url: files.statuses_of([url.text])):
        with pytest.raises(ClipmillError, match=r"has failed for .*SlowDown"):
            ask(Url(bucket.url) / "file")


def die_holding(folder):
    with exclusive_use(folder):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_lock_in_a_bucket_refuses_a_second_job_and_lapses_with_the_first(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.3)
    folder = Url(bucket.url) / "run"
    with exclusive_use(folder), pytest.raises(InputError, match="in use by another job"), exclusive_use(folder):
        pass
    assert bucket.keys() == []

    assert Job(partial(die_holding, folder)).wait() == [-signal.SIGKILL]
    elsewhere = bucket.get("run/.lock").replace(b'"host": "', b'"host": "other-')
    with exclusive_use(folder) as check:
        check()
    bucket.put("run/.lock", elsewhere)
    started = time.monotonic()
    with exclusive_use(folder) as check:
        assert time.monotonic() - started > 2
        bucket.put("run/.lock", elsewhere)
        with pytest.raises(ClipmillError, match="stops writing"):
            check()
    assert bucket.get("run/.lock") == elsewhere
