"""The time, peak memory and recall of `clipmill dedupe`, as a whole command, on made-up embeddings.

python -m tools.bench.dedupe [--sizes 100000 1000000] [--only-write]

Like a CLIP model's, the vectors share one direction and gather in topics of very unequal size. A tenth of them are
copies of others, at cosines from the threshold to 1, and a fiftieth are near copies of one picture.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from clipmill.embeddings.writer import as_lists, write_part
from clipmill.shards.subsets import read_subset

THRESHOLD, TOPICS, FILE_ROWS = 0.95, 1000, 10_000


def unit(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=-1, keepdims=True)


class Pool:
    """The originals come first, then the copies of every eighth of them, and then the large group."""

    def __init__(self, size: int, width: int) -> None:
        self.copies, self.group = size // 10, size // 50
        self.originals = size - self.copies - self.group
        self.cosines = np.linspace(THRESHOLD + 1e-4, 1, self.copies, dtype=np.float32)
        self._draws = np.random.default_rng(0)
        self._spectrum = np.arange(1, width + 1, dtype=np.float32) ** -0.25

    def blocks(self) -> Iterator[np.ndarray]:
        shared, topics, copied = self._directions(1), self._directions(TOPICS), []
        shares = 1 / np.arange(10, TOPICS + 10)
        for start in range(0, self.originals, FILE_ROWS):
            chosen = self._draws.choice(TOPICS, min(FILE_ROWS, self.originals - start), p=shares / shares.sum())
            # Cosines are about 0.5 between topics, and 0.75 within one.
            block = unit(0.5**0.5 * shared + 0.5 * topics[chosen] + 0.5 * self._directions(len(chosen)))
            copied.append(block[::8].copy())
            yield block
        sources = np.concatenate(copied)[: self.copies]
        for start in range(0, self.copies, FILE_ROWS):
            yield self._turned(sources[start : start + FILE_ROWS], self.cosines[start : start + FILE_ROWS, None])
        yield self._turned(np.repeat(unit(shared + self._directions(1)), self.group, axis=0), np.array(0.995, "f4"))

    def _directions(self, count: int) -> np.ndarray:
        return unit(self._draws.standard_normal((count, len(self._spectrum)), np.float32) * self._spectrum)

    def _turned(self, vectors: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        aside = self._directions(len(vectors))
        aside = unit(aside - (aside * vectors).sum(axis=1, keepdims=True) * vectors)
        return cosines * vectors + np.sqrt(1 - cosines**2) * aside


def write_pool(pool: Pool, folder: Path) -> None:
    """A uid is the row's number. Scores are random, so that either of a pair may be kept."""
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, block in enumerate(pool.blocks()):
        columns = {
            "uid": [f"{row:032x}" for row in range(start, start + len(block))],
            "score": np.random.default_rng(number).random(len(block), np.float32),
            "image_embedding": as_lists(block, [True] * len(block)),
        }
        batch = pyarrow.RecordBatch.from_pydict(columns)
        write_part(folder / f"{number:08}.parquet", batch.schema, [batch])
        start += len(block)
    (folder / "written").touch()


def measure(pool: Pool, folder: Path, flags: list[str]) -> float:
    command = [sys.executable, "-m", "clipmill", "dedupe", str(folder), "-o", str(folder / "keep.npy"), "--json"]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--threshold", str(THRESHOLD), *flags], stdout=subprocess.PIPE) as process:
        usage = os.wait4(process.pid, 0)[2]
        seconds, result = time.perf_counter() - start, json.loads(process.communicate()[0])
    kept = np.zeros(pool.originals + pool.copies + pool.group, np.bool_)
    for uids in read_subset(str(folder / "keep.npy")):
        kept[uids.view(">u8")[1::2]] = True
    left = kept[: 8 * pool.copies : 8].astype(int) + kept[pool.originals : -pool.group]
    wrongly = (left == 0).sum() + (~np.delete(kept[: pool.originals], np.arange(pool.copies) * 8)).sum()
    print(
        f"{len(kept):,} vectors: {seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB; found {np.mean(left < 2):.2%} "
        f"of the pairs, and {np.mean(left[pool.cosines < THRESHOLD + 0.01] < 2):.2%} of those within 0.01 of the "
        f"threshold; {kept[-pool.group :].sum()} left of the group; {wrongly} dropped wrongly; {result}",
        flush=True,
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--folder", type=Path, default=Path(".bench/dedupe"))
    parser.add_argument("--only-write", action="store_true", help="write the vectors, and time nothing")
    arguments, flags = parser.parse_known_args()
    seconds = []
    for size in arguments.sizes:
        pool, folder = Pool(size, arguments.width), arguments.folder / f"{size}x{arguments.width}"
        if not (folder / "written").exists():
            write_pool(pool, folder)
        if not arguments.only_write:
            seconds.append(measure(pool, folder, flags))
    if len(seconds) > 1:
        print(f"The last took {seconds[-1] / seconds[0]:.1f} times as long as the first.")


if __name__ == "__main__":
    main()
