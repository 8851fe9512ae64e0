"""The vote that keeps the ranks in step."""

import os
import signal
import threading
from functools import partial

import pytest

from clipmill.distributed import World, join_world
from clipmill.engine.update import Update
from tests.support import sabotage
from tests.support.processes import Job
from tests.support.samples import pair_shards

HOST_EXCHANGES = ("merge_on_host", "sum_on_host", "gather")


def hold_votes_until_their_step_is_computed():
    """Also, no rank may wait for the others on the host from the second step until the last."""
    computed, merge, update = threading.Semaphore(0), World.merge_on_host, Update.__call__
    last_computed = [0]

    def noted_update(self, micro_batches, step, lr):
        scalars = update(self, micro_batches, step, lr)
        last_computed[0] = step + 1
        computed.release()
        return scalars

    def held_merge(*arguments):
        assert computed.acquire(timeout=60), "the step waited for its vote"
        return merge(*arguments)

    def guarded(exchange):
        def call(*arguments):
            is_in_the_way = threading.current_thread() is threading.main_thread() and 1 <= last_computed[0] < 4
            assert not is_in_the_way, f"step {last_computed[0]} waited for {exchange.__name__}"
            return exchange(*arguments)

        return call

    Update.__call__, World.merge_on_host = noted_update, held_merge
    for name in HOST_EXCHANGES:
        setattr(World, name, guarded(getattr(World, name)))


def signal_in_step(step, rank):
    def send(now, _):
        if now == step and int(os.environ.get("RANK", 0)) == rank:
            os.kill(os.getpid(), signal.SIGTERM)

    sabotage.before_steps(send)


def slow_votes_and_a_signal():
    hold_votes_until_their_step_is_computed()
    signal_in_step(3, rank=1)


def test_steps_do_not_wait_for_votes_which_still_stop_the_run_and_count_damage_exactly(runs, tmp_path):
    data = pair_shards(tmp_path / "data", 40, replace={n: {"jpg": b"<html>", "txt": b"x"} for n in range(0, 40, 4)})
    options = {"train_data": data, "max_damaged_fraction": 0.5, "log_every_n_steps": 100}
    runs.finish(ranks=2, before=slow_votes_and_a_signal, **options)
    assert runs.saved_steps() == [4]

    runs.train("alone", stop_after_step=4, **options)
    damaged = runs.lines("alone", "damaged.jsonl")
    assert {line["step"] for line in damaged} >= {2, 3}
    assert runs.lines(file="damaged.jsonl") == damaged
    assert runs.latest()["damaged_samples"] == len(damaged)


def test_a_single_process_saves_the_step_in_which_the_signal_came(runs):
    runs.finish(before=partial(signal_in_step, 3, rank=0))
    assert runs.saved_steps() == [3]


def merge_and_then_lose_a_leaf():
    with join_world("cpu") as world:
        merged = world.merge_on_host([world.rank], lambda parts: [rank for part in parts for rank in part])
        print(sorted(merged), flush=True)
        world.gather(None)
        if world.rank < world.size - 1:
            with pytest.raises(RuntimeError, match="by peer"):
                world.merge_on_host(1, sum)
            print("noticed", flush=True)
            signal.pause()  # so that no other rank learns it from this one's exit
        os._exit(0)


def test_a_tree_of_two_levels_reaches_every_rank_and_so_does_the_loss_of_one():
    job = Job(merge_and_then_lose_a_leaf, ranks=7)
    try:
        job.processes.pop().join(120)
        job.wait_until(lambda: job.stdout.count("noticed") == 6)
        assert job.stdout.count(str(list(range(7)))) == 7
    finally:
        job.kill()
