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
JOBS = {
    "ViT-B-32, batch 64, fp32": "--model ViT-B-32 --batch-size 64 --precision fp32",
    "ViT-B-32, batch 128, bf16": "--model ViT-B-32 --batch-size 128",
    "  with --grad-checkpointing": "--model ViT-B-32 --batch-size 128 --grad-checkpointing",
    "  4 x 32, every graph kept": "--model ViT-B-32 --batch-size 32 --accum-freq 4",
    "  4 x 32, sigmoid loss, one graph": "--model ViT-B-32 --batch-size 32 --accum-freq 4 --siglip --kept-graphs 1",
    "SigLIP 2, batch 2": f"--model {_SIGLIP_2} --batch-size 2",
    "  its last two blocks": f"--model {_SIGLIP_2} --batch-size 2 --unfreeze-blocks 2 --lock-text",
    "RN50, batch 32": "--model RN50 --batch-size 32",
}


def estimate_and_peak(flags: str, shards: str) -> tuple[float, float]:
    """In GiB. The second step runs while the first one's checkpoint is written, as it will in any long run."""
    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, "-m", "clipmill", "train", *flags.split(), "--train-data", shards, "--logs", logs]
        command += ["--device=cpu", "--max-steps=2", "--save-every-steps=1", "--workers=0", "--report-to=none"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
            assert job.stdout
            output = job.stdout.read()
            _, status, usage = os.wait4(job.pid, 0)
    if status or not (estimate := re.search(r"about ([\d.]+) GiB a rank", output)):
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return float(estimate[1]), usage.ru_maxrss / 2**20


def main(*names: str) -> None:
    """Of the jobs with one of these in their names, or of all."""
    shards = ensure_shards(Path(".bench/long-captions").absolute(), CAPTIONS_THAT_FILL_THE_CONTEXT)
    for name, flags in JOBS.items():
        if not names or any(part in name for part in names):
            estimate, peak = estimate_and_peak(flags, shards)
            print(
                f"{name:<36} estimated {estimate:5.1f} GiB, measured {peak:5.1f} GiB: {estimate / peak:.2f}", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
