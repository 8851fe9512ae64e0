"""One launch of a run: real ranks, forked from this process, that write down each sample as it enters an update."""

import dataclasses
import functools
import json
import multiprocessing
import os
import signal
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import botocore.loaders
import torch

from clipmill import cli, interruption
from clipmill.cluster.watchdog import Watchdog
from clipmill.contracts import Batch, Transform
from clipmill.data.loader import StepLoader
from clipmill.engine.update import Update
from clipmill.sources.records import Record
from clipmill.storage import service
from tools.s3_server import free_port
from tools.soaking.checks import Steps, require

PATIENCE = 120  # seconds in which nothing happens, after which a launch hangs
SECONDS_A_STEP = 0.04  # of sleep, so that a fault finds a run in every state, and costs few steps
_LABELS = "labels of the soak"


@dataclasses.dataclass
class Labelling:
    """Sends each sample's identity along with its tensors, through workers and prefetching."""

    inner: Transform

    def sample(self, record: Record, seed: int) -> Any:
        return self.inner.sample(record, seed), (zlib.crc32(record.key.encode()), seed % 2**62)

    def collate(self, samples: Sequence[Any]) -> Batch:
        parts, labels = zip(*samples, strict=True)
        return self.inner.collate(parts) | {_LABELS: torch.tensor(labels)}


def make_faults_cheap() -> None:
    """Shorten the product's pauses, and parse botocore's files once for all the processes to come."""
    service._LONGEST_PAUSE = 0.2  # type: ignore[assignment]
    interruption.GRACE_SECONDS = 0.2
    create = Watchdog.__init__

    def create_with_a_quick_pulse(self: Watchdog, *arguments: Any) -> None:
        create(self, *arguments)
        self._interval = 0.2

    Watchdog.__init__ = create_with_a_quick_pulse  # type: ignore[assignment,method-assign]
    files = botocore.loaders.JSONFileLoader
    files.load_file = staticmethod(functools.cache(files().load_file))


def _be_a_rank(words: list[str], variables: dict[str, str], notes: Path, pause: float) -> None:
    os.environ.update(variables)
    for descriptor in (1, 2):
        os.dup2(os.open(notes.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    stream, update = StepLoader.stream, Update.__call__

    def labelled_stream(self: StepLoader, *arguments: Any, **options: Any) -> Any:
        return stream(dataclasses.replace(self, transform=Labelling(self.transform)), *arguments, **options)

    def noted_update(self: Update, micro_batches: list[Batch], step: int, lr: float) -> Any:
        rows = [row for batch in micro_batches for row in batch.pop(_LABELS).tolist()]
        with open(notes, "a") as file:
            file.write(json.dumps([step + 1, rows]) + "\n")
        time.sleep(pause)
        return update(self, micro_batches, step, lr)

    StepLoader.stream, Update.__call__ = labelled_stream, noted_update  # type: ignore[method-assign]
    sys.exit(cli.main(words))


class Launch:
    def __init__(self, words: list[str], size: int, folder: Path, pause: float = SECONDS_A_STEP) -> None:
        folder.mkdir(parents=True)
        shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self._notes = [folder / f"{rank}.jsonl" for rank in range(size)]
        self.ranks = []
        for rank, notes in enumerate(self._notes):
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
            arguments = (words, variables if size > 1 else {}, notes, pause)
            self.ranks.append(multiprocessing.get_context("fork").Process(target=_be_a_rank, args=arguments))
            self.ranks[-1].start()

    def __enter__(self) -> "Launch":
        return self

    def __exit__(self, *_: object) -> None:
        for number, rank in enumerate(self.ranks):
            signal_all(self.workers(number), signal.SIGKILL)
            rank.kill()
            rank.join()

    def workers(self, rank: int) -> list[int]:
        """The ids of a rank's loader workers, which its main thread forks."""
        if self.ranks[rank].is_alive():
            with suppress(OSError):
                pid = self.ranks[rank].pid
                return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
        return []

    def steps_begun(self) -> int:
        """By every rank."""
        return min(notes.read_bytes().count(b"\n") if notes.exists() else 0 for notes in self._notes)

    def exit_codes(self) -> list[int | None]:
        return [rank.exitcode for rank in self.ranks]

    def is_whole(self) -> bool:
        return set(self.exit_codes()) == {None}

    def run_until(self, condition: Callable[[], object], at_most: float | None = None) -> bool:
        """False if a rank ends first, or if `at_most` seconds pass."""
        began = time.monotonic()
        while self.is_whole() and (at_most is None or time.monotonic() - began < at_most):
            if condition():
                return True
            self._pause(began)
        return False

    def run_for(self, seconds: float) -> bool:
        self.run_until(lambda: False, seconds)
        return self.is_whole()

    def run_to_the_end(self) -> None:
        began = time.monotonic()
        while None in self.exit_codes():
            self._pause(began)

    def logs(self, last_characters: int = 0) -> str:
        logs = [log for notes in self._notes if (log := notes.with_suffix(".log")).exists()]
        return "".join(f"--- {log}\n{log.read_text(errors='replace')[-last_characters:]}" for log in logs)

    def require(self, condition: object, complaint: str) -> None:
        if not condition:
            require(False, f"{complaint} (exit codes {self.exit_codes()}):\n{self.logs(3000)}")

    def consumed(self) -> Steps:
        """The steps that every rank began."""
        parts = defaultdict(list)
        for notes in self._notes:
            for line in notes.read_text().split("\n")[:-1] if notes.exists() else []:
                step, rows = json.loads(line)
                parts[step].append(rows)
        whole = {step: shares for step, shares in parts.items() if len(shares) == len(self._notes)}
        return {step: [(label, seed) for rows in shares for label, seed in rows] for step, shares in whole.items()}

    def _pause(self, began: float) -> None:
        if time.monotonic() - began > PATIENCE:
            last_step_at = max((notes.stat().st_mtime for notes in self._notes if notes.exists()), default=0)
            self.require(time.time() - last_step_at < PATIENCE, "the launch hangs")
        time.sleep(0.03)


def signal_all(pids: Sequence[int | None], number: int) -> None:
    for pid in filter(None, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, number)
