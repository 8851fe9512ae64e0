"""The memory estimate beside the measured peak of the training process, on the CPU.

python -m tools.bench.memory_peaks [PART OF A NAME...]
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.bench.crops import CAPTIONS_THAT_FILL_THE_CONTEXT, ensure_shards

_SIGLIP_2 = "hf:google/siglip2-base-patch16-224"
_FP32 = "--model ViT-B-32 --precision fp32"
JOBS = {  # the ranks, and the flags
    "ViT-B-32, batch 128, bf16": (1, "--model ViT-B-32 --batch-size 128"),
    "4 x 32, every graph kept": (1, "--model ViT-B-32 --batch-size 32 --accum-freq 4"),
    "recomputed, batch 4, bf16": (1, "--model ViT-B-32 --batch-size 4 --grad-checkpointing"),
    "2 x 16, fp32, sigmoid loss": (1, f"{_FP32} --batch-size 16 --accum-freq 2 --siglip --kept-graphs 1"),
    "DDP, 2 x 2, fp32": (2, f"{_FP32} --batch-size 2 --accum-freq 2"),
    "SigLIP 2, batch 2, fp32": (1, f"--model {_SIGLIP_2} --batch-size 2 --precision fp32"),
    "its last two blocks": (1, f"--model {_SIGLIP_2} --batch-size 2 --unfreeze-blocks 2 --lock-text"),
}


def estimate_and_peak(ranks: int, flags: str, shards: str) -> tuple[float, float]:
    """In GiB, of the largest rank. The second step runs while the first checkpoint is written."""
    with tempfile.TemporaryDirectory() as logs:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
        command = [sys.executable, *launcher, "-m", "clipmill", "train", *flags.split()]
        command += ["--train-data", shards, "--output-dir", logs]
        command += ["--device=cpu", "--max-steps=2", "--save-every-steps=1", "--workers=0", "--report-to=none"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
            assert job.stdout
            output = job.stdout.read()
            _, status, usage = os.wait4(job.pid, 0)
    if status or not (estimate := re.search(r"about ([\d.]+) GiB per rank", output)):
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return float(estimate[1]), usage.ru_maxrss / 2**20


def main(*names: str) -> None:
    """Of the jobs with one of these in their names, or of all."""
    shards = ensure_shards(Path(".bench/long-captions").absolute(), CAPTIONS_THAT_FILL_THE_CONTEXT)
    for name, (ranks, flags) in JOBS.items():
        if not names or any(part in name for part in names):
            estimate, peak = estimate_and_peak(ranks, flags, shards)
            print(
                f"{name:<36} estimated {estimate:5.1f} GiB, measured {peak:5.1f} GiB: {estimate / peak:.2f}", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
