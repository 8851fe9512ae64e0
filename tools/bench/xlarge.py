"""Planning the xlarge scale for one of 1,024 ranks, on a made-up manifest of 12.8 billion samples.

The measured process does the first rank's work, which is the most: it reads the manifest, checks its own share of
the shards (sparse files), fits the batch to memory, and works out its rows of the last step. The other ranks are
taken to have found their shares sound.
"""

import argparse
import hashlib
import importlib
import json
import resource
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clipmill.recipes.lookup import find_recipe

RANKS = 1024
SHARDS = 1_280_000
SAMPLES_A_SHARD = 10_000
BYTES_A_SAMPLE = 35_000


def write_pool(folder: Path) -> None:
    from clipmill.shards import index
    from clipmill.shards.layouts import Layout
    from clipmill.shards.manifest import ShardFacts, write_manifest

    size, layouts = SAMPLES_A_SHARD * BYTES_A_SAMPLE, [Layout(("jpg", "json", "txt"), (), SAMPLES_A_SHARD, "0", False)]
    hashes = (hashlib.sha256(b"%d" % number).hexdigest() for number in range(SHARDS))
    shards = [ShardFacts(f"{n:08}.tar", SAMPLES_A_SHARD, size, h[:32], h[32:], layouts) for n, h in enumerate(hashes)]
    (folder / index.FOLDER_NAME).mkdir()
    for shard in shards[: SHARDS // RANKS]:
        with open(folder / shard.name, "wb") as file:
            file.truncate(size)
        header = {"size": size, "modified_ns": (folder / shard.name).stat().st_mtime_ns, "digest": shard.digest}
        text = json.dumps(header | {"damage": None, "layouts": list(map(asdict, layouts))}).encode()
        with open(folder / index.FOLDER_NAME / f"{shard.name}.idx", "wb") as file:
            file.truncate(
                file.write(index.MAGIC + struct.pack("<I", len(text)) + text) + SAMPLES_A_SHARD * index.ENTRY.itemsize
            )
    write_manifest(folder, "made-up", shards)


def plan_as_the_first_rank(folder: Path) -> None:
    started = time.perf_counter()
    importlib.import_module("clipmill.run")  # first, as in `clipmill train`
    import torch

    from clipmill.config.resolve import resolve
    from clipmill.config.train_config import TrainConfig
    from clipmill.distributed import World
    from clipmill.run.folder import RunFolder
    from clipmill.run.plan import plan_run
    from clipmill.run.plan_summary import format_summary, plan_summary

    imported, imported_mb = time.perf_counter(), _peak_mb()
    options: dict[str, Any] = {"scale": "xlarge", "train_data": folder, "output_dir": folder, "read_run": 32}
    config = resolve(TrainConfig(**options, device_memory=40))
    plan = plan_run(config, find_recipe(config), RunFolder.of(config), World(torch.device("cuda"), rank=0, size=RANKS))
    fingerprint = plan.data.describe()["fingerprint"]
    refs = plan.data.sampler(plan.config).refs(plan.schedule.total_steps - 1, plan.split.rows(0))
    ended = time.perf_counter()
    print(*format_summary(plan_summary(plan)), sep="\n")
    print(f"\nThe data's fingerprint is {fingerprint}; the last step's {len(refs)} rows begin at {refs[0].record:,}.")
    print(f"{ended - started:.1f} s and {_peak_mb():,.0f} MB at the peak, ", end="")
    print(f"of which {imported - started:.1f} s and {imported_mb:,.0f} MB are imports")


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.xlarge", description=__doc__)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--plan", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        write_pool(arguments.write)
    elif arguments.plan:
        plan_as_the_first_rank(arguments.plan)
    else:
        with tempfile.TemporaryDirectory() as folder:
            for stage in ("--write", "--plan"):  # apart, so that the peak is the planner's own
                subprocess.run([sys.executable, "-m", "tools.bench.xlarge", stage, folder], check=True)


if __name__ == "__main__":
    main()
