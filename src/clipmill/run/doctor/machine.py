"""Checks of the hardware, the network and the limits of the operating system."""

import os
import resource
import shutil
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import clipmill
from clipmill.distributed import World
from clipmill.engine.precision import compute_dtype
from clipmill.options.execution import ExecutionOptions
from clipmill.parallel import usable_cores
from clipmill.run.doctor.results import Finding
from clipmill.run.memory_estimate import GIB

SHARED_MEMORY = "/dev/shm"
DEVICE_CURE = "Check the node's GPUs and driver with nvidia-smi, or leave the node out (sbatch --exclude)."
NETWORK_CURE = (
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that reaches the other nodes. "
    "NCCL_DEBUG=INFO shows which one NCCL uses."
)
SHARED_MEMORY_CURE = "Enlarge /dev/shm (docker run --shm-size or --ipc=host), or lower --workers."
OPEN_FILES_CURE = 'Run `ulimit -n "$(ulimit -Hn)"` before the job. If that is too few, ask for a higher hard limit.'
_LEAST_FREE_SHARE = 0.85  # which the choice of the micro-batch counts on
_ETHERNET_GB_PER_SECOND = 1.25  # 10 Gbit/s


class Identity(NamedTuple):
    """What must agree, or differ, between the ranks."""

    software: str
    gpu: str | None  # its UUID


def identity_of(device: torch.device) -> Identity:
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    return Identity(f"clipmill {clipmill.__version__} and torch {torch.__version__} on {device.type}", gpu)


def check_device(device: torch.device, options: ExecutionOptions) -> Finding:
    # Small integers, whose sums are exact in every format.
    matrix = torch.randint(-1, 2, (256, 256), generator=torch.Generator().manual_seed(0))
    for dtype in (torch.float32, compute_dtype(options.precision)):
        if not _square(matrix.to(device, dtype)).cpu().long().equal(matrix @ matrix):
            return Finding("failed", f"a matrix product in {dtype} on {device} is wrong")
    software = identity_of(device).software
    if device.type == "cpu":
        if options.device == "auto" and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
            cure = "Install a CUDA build of torch that suits the driver (see nvidia-smi), or pass --device cpu."
            return Finding("failed", "SLURM gave this node GPUs, but torch sees none and would train on the CPU", cure)
        return Finding("ok", f"{usable_cores()} core(s); {software}")
    free, total = torch.cuda.mem_get_info(device)
    text = f"{torch.cuda.get_device_name(device)}, {free / GIB:.1f} of {total / GIB:.1f} GiB free; {software}"
    if free < _LEAST_FREE_SHARE * total and not options.device_memory:
        cure = f"End the other programs that nvidia-smi lists, or pass --device-memory {free / GIB:.1f}."
        return Finding("warning", text, cure, {"free_gib": free / GIB})
    return Finding("ok", text, figures={"free_gib": free / GIB})


def compare_devices(identities: Sequence[Identity], rank: int, backend: str | None) -> Finding | None:
    own, first = identities[rank], identities[0]
    if own.software != first.software:
        cure = "Use one Python environment and one kind of device on all nodes."
        return Finding("failed", f"has {own.software}, but rank 0 has {first.software}", cure)
    if own.gpu and backend != "gloo" and sum(other.gpu == own.gpu for other in identities) > 1:
        cure = "Start one rank for each GPU. Leave out --device cuda:N, and --no-set-device-rank if ranks see all GPUs."
        return Finding("failed", "shares its GPU with another rank, which NCCL does not allow", cure)
    return None


def check_collectives(world: World) -> Finding:
    """Each one that training uses, with a known answer, and then their speed."""
    if not world.is_distributed:
        return Finding("skipped", "there is only one process")
    ranks, counts = torch.arange(1.0, world.size + 1, device=world.device), [1] * world.size
    own, copied = ranks[world.rank : world.rank + 1], ranks + world.rank
    world.copy_from_main(copied)
    answers = {
        "broadcast": (copied, ranks),
        "all-reduce": (world.sum(own.clone()), ranks.sum(0, keepdim=True)),
        "all-gather": (world.gather_rows(own, counts), ranks),
        "reduce-scatter": (world.sum_own_rows(ranks, counts), own * world.size),
    }
    is_wrong = [not result.equal(expected) for result, expected in answers.values()]
    payload = torch.zeros((256 if world.device.type == "cuda" else 8) * 2**20 // 4, device=world.device)
    seconds = _least_seconds(lambda: world.sum(payload)[0].item())
    latency = _least_seconds(lambda: world.sum_on_host([0]))
    if any(is_wrong):
        wrong = [name for name, differs in zip(answers, is_wrong, strict=True) if differs]
        cure = "Try NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 to find the faulty link, and report it to your admins."
        return Finding("failed", f"wrong result of {' and '.join(wrong)}", cure)
    # As nccl-tests state it: what each link carries, which does not depend on the number of ranks.
    bandwidth = payload.nbytes / seconds * 2 * (world.size - 1) / world.size / 1e9
    text = (
        f"{world.size} rank(s) over {torch.distributed.get_backend()}; all-reduce of {payload.nbytes >> 20} MiB at "
        f"{bandwidth:.3g} GB/s (bus bandwidth); a control message takes {1000 * latency:.2g} ms"
    )
    figures = {"bus_gb_per_second": bandwidth, "control_ms": 1000 * latency}
    if world.device.type == "cuda" and world.size > 1 and bandwidth < _ETHERNET_GB_PER_SECOND:
        cure = "That is slower than 10 Gbit/s Ethernet. See with NCCL_DEBUG=INFO whether NCCL found the fast network."
        return Finding("warning", text, cure, figures)
    return Finding("ok", text, figures=figures)


def check_shared_memory(needed: int) -> Finding:
    """`needed` is what the batches of this node's loaders take on their way to the ranks."""
    if not needed or not os.path.isdir(SHARED_MEMORY):
        return Finding("skipped", f"the loader does not use {SHARED_MEMORY} here")
    torch.zeros(1024).share_memory_()
    free = shutil.disk_usage(SHARED_MEMORY).free
    text = f"{SHARED_MEMORY} has {free / 2**20:,.0f} MiB free, and the loaders need about {needed / 2**20:,.0f} MiB"
    return Finding("ok" if free >= needed else "failed", text, figures={"free_mib": free / 2**20})


def check_open_files(world_size: int, workers: int) -> Finding:
    # Connections to every rank in each process group, each worker's pipes and batches, and the libraries' own.
    needed = 4 * world_size + 16 * workers + 128
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", "there is no limit")
    text = f"a rank may have {limit:,} files open, and needs about {needed:,}"
    return Finding("ok" if limit >= needed else "failed", text, figures={"limit": limit})


def _square(matrix: Tensor) -> Tensor:
    return matrix @ matrix


def _least_seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)
