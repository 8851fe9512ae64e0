"""Cached features: their speed against the peers, and what fixed views cost in accuracy."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import clipmill
from clipmill.options.yaml_files import shipped_config
from clipmill.shards.writer import write_shards
from tools import fashion_mnist
from tools.bench.__main__ import ALLOCATOR
from tools.bench.crops import ensure_small_shard
from tools.bench.end_to_end import Job, launched
from tools.bench.speed_table import SIGLIP, Row

# The data is one batch, so each step is an epoch.
_JOBS = {
    "siglip": (Row(SIGLIP, 1, flags=("--unfreeze-blocks=2", "--lock-text"), peer="transformers"), 16),
    "lock-image": (Row("ViT-B-16", 1, flags=("--lock-image",)), 64),
}
_FASHION = Path("/usr/share/datasets/fashion-mnist")
_TOP_1 = "eval/zeroshot_top1"
_SETTINGS = {"precision": "fp32", "device": "cpu", "workers": 0, "report_to": "none", "lr": 1e-3, "warmup_ratio": 0.1}


def speed(name: str, folder: Path, rounds: int) -> None:
    """Each side's first step is left out. In it clipmill fills an empty cache."""
    row, batch_size = _JOBS[name]
    os.environ.update(ALLOCATOR)
    shard = ensure_small_shard(folder / f"first-{batch_size}", batch_size)
    job = Job(shard, row.model, "cpu", "fp32", batch_size, 0, 1, 1, False, str(folder / "peer"), warm_up_lines=1)
    with tempfile.TemporaryDirectory() as cache:
        own_flags = (*row.flags, "--views=1", f"--feature-cache={cache}")
        job = replace(job, peer=row.peer, own_flags=own_flags, peer_flags=row.flags)
        with launched("clipmill", job) as ours, launched(row.peer, job) as theirs:
            pairs = [(theirs.samples_per_second(), ours.samples_per_second()) for _ in range(rounds)]
    peer_rate, own_rate = map(statistics.median, zip(*pairs, strict=True))
    gains = [own / peer for peer, own in pairs]
    print(f"{name}, batch {batch_size}: {row.peer} {peer_rate:.2f}, clipmill {own_rate:.2f} samples/s, ", end="")
    print(f"{statistics.median(gains):.2f}x ({' '.join(f'{gain:.2f}' for gain in gains)})")


def accuracy(folder: Path, seeds: list[int], scales: list[float]) -> None:
    """A small model learns half of Fashion-MNIST's classes. Then its last block learns all, from a few pictures."""
    data, model = folder / "views", f"local-dir:{shipped_config('nano/open_clip_config.json').parent}"
    if not (data / "five" / "sizes.json").exists():
        subprocess.run([sys.executable, "-m", "tools.fashion_mnist", data, "--train=500", "--test=2000"], check=True)
        later = itertools.islice(fashion_mnist.samples(_FASHION, "train", 24_500), 500, None)
        write_shards(data / "five", (each for each in later if int(each[1]["cls"]) % 2), 5000)
    usual = _SETTINGS | {"model": model, "global_batch_size": 50}
    start = clipmill.train(usual | {"train_data": data / "five", "epochs": 1, "output_dir": data, "name": "start"})
    usual |= {"pretrained": str(start.checkpoint), "train_data": data / "train", "epochs": 16, "unfreeze_blocks": 1}
    usual |= {"zeroshot_data": data / "eval", "zeroshot_frequency": 0}
    for scale, views in itertools.product(scales, (1, 4, None)):
        scores = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as logs:
                options = {"views": views, "seed": seed, "aug_cfg": {"scale": (scale, 1.0)}, "feature_cache": logs}
                run = clipmill.train(usual | options | {"output_dir": logs})
                lines = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
                before, *_, after = (line[_TOP_1] for line in lines if _TOP_1 in line)
                scores.append(after)
        each = " ".join(f"{score:.1%}" for score in scores)
        label = f"crops from {scale:.0%}, {views or 'fresh'} view(s)"
        print(f"{label}: from {before:.1%} to {statistics.mean(scores):.1%} ({each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.frozen", description=__doc__)
    parser.add_argument("part", choices=[*_JOBS, "accuracy"])
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns; the median counts")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scales", type=float, nargs="+", default=[0.9, 0.4], help="the least area of a crop")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="holds the data, and the peer's packages")
    arguments = parser.parse_args()
    if arguments.part == "accuracy":
        accuracy(arguments.folder.absolute(), arguments.seeds, arguments.scales)
    else:
        speed(arguments.part, arguments.folder.absolute(), arguments.rounds)


if __name__ == "__main__":
    main()
