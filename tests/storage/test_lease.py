import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from clipmill.errors import ClipmillError, InputError
from clipmill.storage import lease, s3
from clipmill.storage.lock import exclusive_use
from clipmill.storage.urls import Url

RELEASED_LOCK = (Path(__file__).parents[1] / "stored" / "release-0.1.0" / "lock.json").read_bytes()


@pytest.fixture(autouse=True)
def _quick_renewals(monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.02)


def take(contender):
    try:
        contender.acquire()
    except InputError:
        return False
    return True


def paused_before_its_first_write(folder, reads, pause):
    """A contender that calls `pause` when it has read the lock so many times, and so has found it free."""
    contender, count = lease.Lease(folder), iter(range(1, 10**9))
    read = contender._read

    def read_and_pause():
        seen = read()
        if next(count) == reads:
            pause()
        return seen

    contender._read = read_and_pause
    return contender


@pytest.mark.parametrize("is_stale", [False, True])
def test_of_two_jobs_that_found_the_lock_free_only_the_first_writer_wins(store, monkeypatch, is_stale):
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda _: None)  # a renewal could oust the second by chance
    folder = Url(store.url) / "run"
    if is_stale:
        store.put("run/.lock", RELEASED_LOCK)
    first = lease.Lease(folder)
    second = paused_before_its_first_write(folder, 8 if is_stale else 1, first.acquire)
    assert not take(second)
    first.check()
    first.release()


@pytest.mark.parametrize("conditions", ["ignored", "not implemented"])
def test_a_store_without_conditional_writes_has_one_winner_too(bucket, proxy, monkeypatch, conditions):
    def call(service, operation, url, real=s3.S3.call, **arguments):
        plain = {name: value for name, value in arguments.items() if not name.startswith("If")}
        is_refused = conditions == "not implemented" and plain != arguments
        return real(service, operation, url + "-refused" * is_refused, **plain)

    proxy.interfere = lambda method, path: 501 if "-refused" in path else None
    monkeypatch.setattr(s3.S3, "call", call)
    together, written = threading.Barrier(2), threading.Barrier(2)

    def until_both_have_written(_):
        with suppress(threading.BrokenBarrierError):
            written.wait()

    def contend(contender):
        try:
            return take(contender)
        finally:
            written.abort()

    monkeypatch.setattr(lease, "time", SimpleNamespace(time=time.time, sleep=until_both_have_written))
    contenders = [paused_before_its_first_write(Url(bucket.url), 1, together.wait) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        won = list(pool.map(contend, contenders))
    assert sorted(won) == [False, True]
    taken = bucket.get(".lock")
    while bucket.get(".lock") == taken:  # until a renewal
        time.sleep(0.1)
    contenders[won.index(True)].release()


def test_a_renewal_in_the_middle_of_a_check_does_not_fail_it(cloud, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 60)
    folder = Url(cloud.url)
    read, renewals = folder.service._read, [1, 2]

    def renew_and_read(*arguments):
        if renewals:
            cloud.put(".lock", cloud.get(".lock") + b" " * renewals.pop())
        return read(*arguments)

    with exclusive_use(folder) as check:
        monkeypatch.setattr(folder.service, "_read", renew_and_read)
        check()
        assert not renewals
    assert cloud.keys() == []


def test_a_late_renewal_does_not_take_the_lock_back(store):
    has_woken = threading.Event()

    def freeze_while_another_job_takes_over():
        store.put(".lock", RELEASED_LOCK)
        has_woken.set()

    holder = lease.Lease(Url(store.url))
    read = holder._read

    def read_and_freeze():
        seen = read()
        if threading.current_thread() is not threading.main_thread() and not has_woken.is_set():
            freeze_while_another_job_takes_over()
        return seen

    holder._read = read_and_freeze
    holder.acquire()
    has_woken.wait()
    holder._renewing.join(3)
    with pytest.raises(ClipmillError, match="stops writing"):
        holder.check()
    assert store.get(".lock") == RELEASED_LOCK
    store.delete(".lock")
    with pytest.raises(ClipmillError, match="stops writing"):
        holder.check()


def test_a_write_whose_answer_was_lost_still_takes_the_lock(gcs):
    def store_and_fail(handler, query, body):
        handler.server.RequestHandlerClass.upload = upload
        upload(handler, query, body)
        return 503, b"", {}

    upload = gcs.RequestHandlerClass.upload
    gcs.RequestHandlerClass = type("Handler", (gcs.RequestHandlerClass,), {"upload": store_and_fail})
    with exclusive_use(Url(gcs.url)):
        assert gcs.keys() == [".lock"]


def test_a_lock_of_the_first_release_is_watched_and_then_taken_over(store, logged):
    store.put(".lock", RELEASED_LOCK)
    with exclusive_use(Url(store.url)):
        assert store.get(".lock") != RELEASED_LOCK
    assert "is locked; waiting" in logged[0]
