"""What the ranks' agreement adds to a step: python -m tools.bench.control

The real loop runs with its hook for damaged samples, and with a sleep for each step, as when the host waits for a GPU.
The peer is a loop that blocks on gloo's all-reduce after each step, and on a gather if a sample was damaged.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from clipmill.contracts import Damage, Hook, StepData
from clipmill.distributed import World, join_world
from clipmill.engine.loop import run_steps
from clipmill.engine.stopwatch import Stopwatch
from clipmill.hooks.damage import DamageHook
from clipmill.terminal import log
from tools.s3_server import free_port

HOOKS = 6  # as in a run


class Sleep:
    """In place of the update."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.grad_cache = SimpleNamespace(stopwatch=Stopwatch(torch.device("cpu")), count_flops=lambda *_: 0.0)
        self.spans: list[tuple[float, float]] = []

    def __call__(self, *_: object) -> dict[str, torch.Tensor]:
        start = time.perf_counter()
        time.sleep(self.seconds)
        self.spans.append((start, time.perf_counter()))
        return {}

    def gaps(self) -> list[float]:
        return [start - end for (_, end), (start, _) in itertools.pairwise(self.spans)]


class Schedule:
    total_steps = 10**9

    def __call__(self, step: int) -> float:
        return 0.0


def blocking_loop(world: World, update: Sleep, data: Iterator[StepData]) -> None:
    for step in data:
        update()
        if world.sum_on_host([len(step.damaged), *[0] * HOOKS])[0]:
            world.gather(step.damaged)


def our_loop(world: World, update: Any, data: Iterator[StepData]) -> None:
    state: Any = SimpleNamespace(step=0, damaged_samples=0)
    schedule: Any = Schedule()
    hooks = [DamageHook(None, Path(), lambda step: step, 1.0), *(Hook() for _ in range(HOOKS - 1))]
    run_steps(state, update, data, schedule, hooks, world)


def overhead(world: World, loop: Callable[..., None], options: argparse.Namespace, has_damage: bool) -> float:
    """The median time between two sleeps, over steps and then over ranks."""
    damaged = [Damage("key", "shard", "reason")] if has_damage and world.rank == world.size - 1 else []
    update = Sleep(options.step_seconds)
    world.gather(None)
    loop(world, update, itertools.repeat(StepData([{}], damaged), options.steps + 3))
    return statistics.median(world.gather(statistics.median(update.gaps()[2:])))


def tree_alone(world: World, times: int) -> tuple[float, float]:
    """The seconds that one vote takes, and the CPU seconds of one of its messages, at both ends together."""
    world.gather(None)
    start, cpu_start = time.perf_counter(), time.process_time()
    for _ in range(times):
        world.merge_on_host([0] * HOOKS, max)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return seconds / times, sum(world.gather(cpu_seconds)) / times / (2 * (world.size - 1))


def run_rank(rank: int, size: int, port: int, options: argparse.Namespace) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with join_world("cpu") as world:
        cases = itertools.product((False, True), (blocking_loop, our_loop))
        seconds = [overhead(world, loop, options, has_damage) for has_damage, loop in cases]
        seconds += tree_alone(world, options.steps)
        if world.is_main:
            print(f"| {size} | " + " | ".join(f"{1000 * each:.2f}" for each in seconds) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.control", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--step-seconds", type=float, default=0.5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    log.setLevel(logging.ERROR)
    print("Milliseconds a step")
    print("| Ranks | Blocking | Ours | Blocking, damaged | Ours, damaged | One vote | CPU of a message |", flush=True)
    for size in options.ranks:
        port, fork = free_port(), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, size, port, options)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit(f"A rank of {size} failed.")


if __name__ == "__main__":
    main()
