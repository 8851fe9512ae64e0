import argparse
import multiprocessing
import os
import platform
import shlex
from pathlib import Path

import torch

from clipmill.engine.precision import is_emulated
from tools.bench.crops import ensure_shards
from tools.bench.end_to_end import Job
from tools.bench.in_process import matrix_product_rate
from tools.bench.parts import PARTS, SIDES, USUAL_PARTS, Bench, in_fresh_process
from tools.bench.speed_table import ROWS

# Without these, glibc returns every large tensor to the kernel, and page faults cost both sides a fifth.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description="Compare clipmill with its peers.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default="ViT-B-32")
    parser.add_argument("--precision", choices=("amp_bf16", "fp32"), help="default: the faster on this device")
    parser.add_argument("--batch-size", type=int, help="default: 64 on the CPU, 512 on a GPU")
    parser.add_argument("--workers", type=int, help="default: 1 on the CPU, three quarters of the cores on a GPU")
    parser.add_argument("--torchcompile", action="store_true", help="for both sides")
    parser.add_argument("--generated-data", action="store_true", help="in place of Debian's photographs and captions")
    parser.add_argument("--rounds", type=int, default=1, help="the sides take turns; the median counts")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=USUAL_PARTS, help="default: the first three")
    parser.add_argument("--all", dest="only", action="store_const", const=PARTS, help="every part")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="of the part `table`")
    parser.add_argument("--own-flags", type=shlex.split, default=(), help="more flags for clipmill")
    parser.add_argument("--peer-flags", type=shlex.split, default=(), help="more flags for open_clip's trainer")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="holds shards/, and the peer's packages")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    os.environ.update(ALLOCATOR)
    multiprocessing.set_forkserver_preload(["tools.bench.in_process"])
    on_gpu, cores = arguments.device == "cuda", os.cpu_count() or 1
    workers = arguments.workers or (min(16, max(1, cores * 3 // 4)) if on_gpu else 1)
    lacks_bfloat16 = is_emulated(torch.device(arguments.device), torch.bfloat16)
    job = Job(
        shards=ensure_shards(arguments.folder.absolute() / "shards", generated=arguments.generated_data),
        model=arguments.model,
        device=arguments.device,
        precision=arguments.precision or ("fp32" if lacks_bfloat16 else "amp_bf16"),
        batch_size=arguments.batch_size or (512 if on_gpu else 64),
        workers=workers,
        # Workers deliver in bursts, so a stretch between lines is a whole number of turns.
        steps_between_lines=2 * workers if on_gpu else workers,
        timed_lines=5 if on_gpu else 8,
        compiled=arguments.torchcompile,
        peer_packages=str(arguments.folder.absolute() / "peer"),
        own_flags=tuple(arguments.own_flags),
        peer_flags=tuple(arguments.peer_flags),
    )
    hardware = torch.cuda.get_device_name() if on_gpu else platform.machine()
    print(f"{hardware}, {cores} cores, torch {torch.__version__}; {job.model}, {job.precision}, ", end="")
    print(f"batch {job.batch_size}, {job.workers} worker(s){', compiled' if job.compiled else ''}")
    print(f"Data: {job.shards}")
    print(f"Matrix products: {in_fresh_process(matrix_product_rate, job.device, job.precision) / 1e9:,.0f} GFLOP/s")
    print(f"{'':<50}{'peer':>11}{SIDES[1]:>11}{'gain':>9}   (each round)", flush=True)
    bench = Bench(job, arguments.rounds, arguments.folder.absolute(), arguments.rows)
    for part in arguments.only:
        getattr(bench, part.replace("-", "_"))()


if __name__ == "__main__":
    main()
