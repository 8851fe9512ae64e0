"""Loader workers that are killed or stuck, as by the out-of-memory killer or a hung disk."""

import errno
import multiprocessing
import os
import signal
import struct
import time
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection

import pytest
import torch
from torch.utils.data import default_collate, get_worker_info

from clipmill.data import worker_pool, workers
from clipmill.data.loader import StepLoader
from clipmill.data.workers import Loaded, load_in_order
from clipmill.errors import ClipmillError
from clipmill.evaluation import encoder
from clipmill.liveness import note_progress
from clipmill.parallel import map_in_order
from clipmill.storage.feature_cache import FeatureCache
from clipmill.storage.node_cache import NodeCache
from tests.support.processes import Job, children_of

CPU = torch.device("cpu")
KILL, STOP = signal.SIGKILL, signal.SIGSTOP


def is_first_time(mark):
    with suppress(FileExistsError):
        mark.touch(exist_ok=False)
        return True
    return False


def at_once(number, _folder=None):
    os.kill(os.getpid(), number)


def in_the_next_message(number, _folder=None):
    def send_half(self, message):
        os.write(self.fileno(), struct.pack("!i", len(message)) + bytes(message[: len(message) // 2]))
        at_once(number)

    Connection._send_bytes = send_half


def after_the_next_message(number, _folder):
    """Which names shared memory that the trainer has yet to ask for."""
    send = Connection._send_bytes
    Connection._send_bytes = lambda self, message: (send(self, message), at_once(number))


def with_the_shard_caches_lock(number, folder):
    NodeCache(str(folder), 1).fetch("shard", 4, lambda: at_once(number))


def with_the_feature_caches_lock(number, folder):
    with FeatureCache(str(folder), 1).locked():
        at_once(number)


def batch_of(job):
    return {"piped": torch.full([3], job), "shared": default_collate([torch.full([300_000], job)])}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("number", [KILL, STOP], ids=["killed", "stopped"])
@pytest.mark.parametrize(
    "strike",
    [at_once, in_the_next_message, after_the_next_message, with_the_shard_caches_lock, with_the_feature_caches_lock],
)
def test_a_lost_workers_batches_are_made_again(tmp_path, logged, strike, number):
    def load(job):
        if job == 2 and is_first_time(tmp_path / "struck"):
            while not (tmp_path / "taken").exists():  # or the loss of batch 0's memory would give the fault away
                note_progress()
                time.sleep(0.01)
            strike(number, tmp_path)
        if job >= 6:  # in either worker, once the fault has struck
            NodeCache(str(tmp_path), 1).fetch("shard", 4, lambda: [b"data"]).close()
            with FeatureCache(str(tmp_path), 1).locked():
                pass
        return Loaded(batch_of(job), [])

    before = set(children_of(os.getpid()))
    with load_in_order(load, range(9), 2, CPU, **{"timeout": 2} if number == STOP else {}) as loaded:
        batches = [next(loaded).batch]
        (tmp_path / "taken").touch()
        batches += [part.batch for part in loaded]
    torch.testing.assert_close(batches, [batch_of(job) for job in range(9)], rtol=0, atol=0)
    fate = "was killed by SIGKILL" if number == KILL else "made no progress for 0.5 s"
    assert any(line.startswith("Loader worker 0") and fate in line for line in logged)
    assert set(children_of(os.getpid())) <= before


def test_a_worker_that_waits_for_anothers_download_is_not_lost(tmp_path, logged, monkeypatch):
    """The download first retries for a while, and then takes longer than retries may."""
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "1.2")
    cache = NodeCache(str(tmp_path), 1)

    def chunks():
        for turn in range(40):
            note_progress()
            time.sleep(0.05)
            if turn >= 14:
                yield bytes(10_000)

    def load(_):
        cache.fetch("shard", 260_000, chunks).close()
        return Loaded({}, [])

    with load_in_order(load, range(2), 2, CPU, timeout=2) as loaded:
        assert len(list(loaded)) == 2
    assert logged == []


def test_a_wait_for_a_download_that_stands_still_counts_as_a_hang(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "0.1")
    cache = NodeCache(str(tmp_path), 1)

    def stand_still():
        with load_in_order(lambda _: cache.fetch("shard", 4, list), [0], 1, CPU, timeout=0.4) as loaded:
            yield next(loaded)

    with pytest.raises(ClipmillError, match="made no progress"):
        cache.fetch("shard", 4, stand_still)


def test_workers_stack_straight_into_shared_memory():
    def load(job):
        return Loaded(batch := batch_of(job), [], [{"id": get_worker_info().id, "shared": batch["shared"].is_shared()}])

    with load_in_order(load, range(3), 2, CPU) as loaded:
        assert [part.notes for part in loaded] == [[{"id": number, "shared": True}] for number in (0, 1, 0)]


def test_a_bug_in_a_worker_comes_with_its_traceback():
    with (
        pytest.raises(ZeroDivisionError, match="in <lambda>"),
        load_in_order(lambda job: 1 / job, [0], 1, CPU) as loaded,
    ):
        next(loaded)


def test_a_worker_that_reads_in_sequence_is_not_replaced():
    with (
        pytest.raises(ClipmillError, match="its place in shards that are read in sequence is lost"),
        load_in_order(lambda _: at_once(KILL), [0], 1, CPU, is_repeatable=False) as loaded,
    ):
        next(loaded)


def map_with_half_a_result(number):
    has_first_result = multiprocessing.get_context("fork").Semaphore(0)

    def work(item):
        if item == 1:
            has_first_result.acquire()
            in_the_next_message(number)

    with closing(map_in_order(work, range(2), 2)) as results:
        next(results)
        has_first_result.release()
        time.sleep(0.5) if number == STOP else next(results)


def test_a_worker_that_indexes_or_reshards_and_dies_in_its_answer_is_an_error():
    job = Job(map_with_half_a_result, KILL)
    assert job.wait(40) == [1]
    assert "A worker process died" in job.stderr


def test_such_workers_can_be_dismissed_in_the_middle_of_an_answer():
    assert Job(map_with_half_a_result, STOP).wait(40) == [0]


def lose_workers_once(folder):
    load, read = StepLoader.load, encoder._Reader.load

    def load_or_fail(self, job):
        if job[0] in (2, 5) and is_first_time(folder / f"step {job[0]}"):
            in_the_next_message(KILL) if job[0] == 2 else time.sleep(600)
        return load(self, job)

    StepLoader.load = load_or_fail
    encoder._Reader.load = lambda *arguments: at_once(KILL) if is_first_time(folder / "eval") else read(*arguments)


@pytest.mark.slow
def test_a_run_that_loses_workers_ends_with_the_same_bits(runs, tmp_path, classes):
    runs.train("unbroken", zeroshot_data=str(classes))
    job = runs.start(before=partial(lose_workers_once, tmp_path), workers=2, zeroshot_data=classes, rank_timeout=12)
    assert job.wait(60) == [0], job.stderr
    assert job.stderr.count("A new one makes its batches again") >= 3
    runs.assert_same_bits("run", "unbroken")
    assert runs.series("run", "eval/zeroshot_top5") == runs.series("unbroken", "eval/zeroshot_top5")


@pytest.mark.parametrize(("place", "order"), [("training", "lanes"), ("evaluation", "indexed")])
def test_repeated_losses_end_the_run_with_a_save(runs, cli, classes, monkeypatch, place, order):
    load, read = StepLoader.load, encoder._Reader.load
    if place == "training":
        monkeypatch.setattr(StepLoader, "load", lambda self, job: at_once(KILL) if job[0] == 3 else load(self, job))
    else:
        monkeypatch.setattr(encoder._Reader, "load", lambda *given: at_once(KILL) if runs.series() else read(*given))
    error = cli(*runs.words(workers=1, data_order=order, zeroshot_data=classes, eval_every_steps=3), fails=1)
    assert "was killed by SIGKILL, and is the last of 3 lost in a row. Memory has probably run out" in error
    assert runs.saved_steps() == [3]


def test_a_worker_that_cannot_be_replaced_ends_the_run_with_a_save(runs, cli, tmp_path, monkeypatch):
    load, fork = StepLoader.load, os.fork

    def load_or_die(self, job):
        if job[0] == 3:
            (tmp_path / "struck").touch()
            at_once(KILL)
        return load(self, job)

    def fork_while_there_is_memory():
        if (tmp_path / "struck").exists():
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return fork()

    monkeypatch.setattr(StepLoader, "load", load_or_die)
    monkeypatch.setattr(os, "fork", fork_while_there_is_memory)
    assert "no new one can start (Cannot allocate memory)" in cli(*runs.words(workers=1), fails=1)
    assert runs.saved_steps() == [3]


def test_a_batch_that_the_trainer_cannot_take_ends_the_run_with_a_save(runs, cli, monkeypatch):
    arrivals = iter(range(100))

    def pinned(_, loaded):
        if next(arrivals) == 3:
            raise OSError(errno.EMFILE, "Too many open files")
        return loaded

    monkeypatch.setattr(workers, "_pinned", pinned)
    monkeypatch.setattr(worker_pool, "_SECONDS_TO_EXIT", 0.2)
    error = cli(*runs.words(workers=1), fails=1)
    assert "Too many open files" in error
    assert "ulimit -n" in error
    assert runs.saved_steps() == [3]
