import errno
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
from contextlib import suppress

import pytest

from clipmill.storage.node_cache import NodeCache, NoRoomError, in_background

FORK = multiprocessing.get_context("fork")


def cache_in(folder, size):
    return NodeCache(str(folder), (size + 0.5) / 1e9)


def held_bytes(cache):
    """Under the cache's own lock, since a listing is no snapshot."""
    with cache._locks().held(0):
        sizes = []
        for path in cache.folder.glob("[!.]*"):
            with suppress(FileNotFoundError):
                sizes.append(path.stat().st_size)
        return sum(sizes)


def fetch(cache, name, data, size=None):
    with cache.fetch(name, len(data) if size is None else size, lambda: (data[:300], data[300:])) as file:
        return file.read()


def test_the_files_that_were_used_longest_ago_go_first(tmp_path):
    cache = cache_in(tmp_path, 3500)
    for age, name in enumerate("abc"):
        fetch(cache, name, bytes(1000))
        os.utime(cache.folder / name, (age, age))
    cache.open("a").close()
    fetch(cache, "d", bytes(1000))
    assert sorted(path.name for path in cache.folder.glob("[!.]*")) == ["a", "c", "d"]
    with pytest.raises(NoRoomError, match="over its size limit"):
        fetch(cache, "e", bytes(4000), size=0)


def test_two_jobs_stay_within_the_bound_and_read_whole_files(tmp_path):
    def job(seed):
        cache, draws = cache_in(tmp_path, 8000), random.Random(seed)
        for number in draws.choices(range(30), k=60):
            data = bytes([number]) * (500 + 20 * number)
            assert fetch(cache, str(number), data, size=draws.choice([0, None, 1500])) == data
            assert held_bytes(cache) <= 8000

    jobs = [FORK.Process(target=job, args=[seed]) for seed in range(3)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join()
    assert [each.exitcode for each in jobs] == [0, 0, 0]


def test_one_process_writes_and_a_killed_one_leaves_neither_a_lock_nor_half_a_file(tmp_path):
    cache, begun = cache_in(tmp_path, 1500), FORK.Event()

    def stalled():
        yield b"half"
        begun.set()
        signal.pause()

    for next_name in ("a", "other"):
        shutil.rmtree(cache.folder, ignore_errors=True)
        begun.clear()
        writer = FORK.Process(target=cache.fetch, args=["a", 1000, stalled])
        writer.start()
        assert begun.wait(60)
        assert cache.fetch_unless_begun("a", 1000, stalled) is None
        writer.kill()
        writer.join()
        assert cache.open("a") is None
        assert fetch(cache, next_name, b"x" * 1000) == b"x" * 1000
        assert held_bytes(cache) == 1000


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fallocate")
def test_a_download_takes_its_room_on_the_disk_before_its_first_byte(tmp_path):
    cache, size = cache_in(tmp_path, 1 << 21), 1 << 20

    def chunks():
        assert (cache.folder / "a.part").stat().st_blocks * 512 >= size
        yield b"short"

    with cache.fetch("a", size, chunks) as file:
        assert file.read() == b"short"


def test_failed_tasks_do_not_use_up_the_background_threads():
    done = threading.Event()
    for _ in range(20):
        in_background(lambda: int("fault"))
    in_background(done.set)
    assert done.wait(10)


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = cache_in(tmp_path, 5000)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(NoRoomError, match="no space left"):
            fetch(cache, "a", bytes(1000))
    assert not held_bytes(cache)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    with pytest.raises(NoRoomError, match="disk is full"):
        fetch(cache, "a", bytes(1000))
