"""Measurements of one part, each made in a process of its own so that its peak memory is its own."""

import math
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss, SigLipLoss

from clipmill.config.resolve import resolve
from clipmill.config.train_config import TrainConfig
from clipmill.data.loader import StepLoader
from clipmill.distributed import join_world
from clipmill.engine.precision import autocast, compute_dtype, cuda_kernels
from clipmill.losses.clip import clip_loss
from clipmill.losses.siglip import siglip_loss
from clipmill.recipes.lookup import find_recipe
from clipmill.run.build import build_run
from clipmill.run.folder import RunFolder
from clipmill.run.plan import plan_run
from tools.bench.end_to_end import Job


def loss_cost(side: str, loss: str, device_name: str, batch_size: int, width: int) -> tuple[float, float]:
    """Seconds for forward and backward in float32, and MiB above the features, their gradients included."""
    device = torch.device(device_name)
    functions: dict[tuple[str, str], Any] = {
        ("clipmill", "clip"): clip_loss,
        ("clipmill", "siglip"): siglip_loss,
        ("open_clip", "clip"): ClipLoss(),
        ("open_clip", "siglip"): SigLipLoss(),
    }
    features = [torch.randn(batch_size, width, device=device) for _ in range(2)]
    scalars = [torch.tensor(value, device=device) for value in ((1 / 0.07,) if loss == "clip" else (10.0, -10.0))]
    inputs = [F.normalize(each, dim=-1, out=each) for each in features] + scalars

    def forward_and_backward(rows: int = batch_size) -> None:
        leaves = [(each[:rows] if each.ndim else each).detach().requires_grad_() for each in inputs]
        functions[side, loss](*leaves).backward()

    with cuda_kernels(device, deterministic=False):
        forward_and_backward(rows=64)  # libraries allocate their own buffers on first use
        before = _peak_bytes(device)
        seconds = _median_seconds(forward_and_backward, device, repeats=1 if device.type == "cpu" else 11)
    return seconds, (_peak_bytes(device) - before) / 2**20


def step_cost(side: str, job: Job, steps: int) -> tuple[float, float, float]:
    """Samples a second, the share of the matrix-product rate, and peak MiB, on batches that are on the device."""
    options = {"model": job.model, "precision": job.precision, "batch_size": job.batch_size, "warmup": 0}
    config = resolve(TrainConfig.model_validate(options | {"train_data": job.shards, "torchcompile": job.compiled}))
    with join_world(job.device) as world, cuda_kernels(world.device, deterministic=False):
        is_ours = side == "clipmill"
        own = config.model_copy(update={"fast_towers": is_ours, "torchcompile": is_ours and job.compiled})
        plan = plan_run(own, find_recipe(own), RunFolder.of(own), world)
        parts = build_run(plan, world)
        loader = StepLoader(plan.data.source, plan.data.sampler(plan.config), parts.method.transform)
        with loader.stream(range(steps), plan.split.micro_rows(0), 0, world.device) as data:
            batches = [step.micro_batches for step in data]
        flops = sum(parts.update.grad_cache.count_flops(batch, 0) for [batch] in batches)
        update = parts.update if is_ours else _stock_update(parts.built.model, batches, config, world.device)

        def some_steps() -> None:
            for step, batch in enumerate(batches):
                update(batch, step, 1e-5)

        some_steps()
        seconds = _median_seconds(some_steps, world.device, repeats=1 if world.device.type == "cpu" else 7)
        peak, best_rate = _peak_bytes(world.device), matrix_product_rate(job.device, job.precision)
        return steps * job.batch_size / seconds, 100 * flops / seconds / best_rate, peak / 2**20


def matrix_product_rate(device_name: str, precision: Any) -> float:
    """The FLOP/s of the fastest product of two square matrices; on a shared machine a median would flatter a step."""
    device, rates = torch.device(device_name), []
    for side in (1024, 2048) if device.type == "cpu" else (4096, 8192):
        matrix = torch.randn(side, side, device=device, dtype=compute_dtype(precision))
        product = partial(torch.mm, matrix, matrix.T)
        rates += [2 * side**3 / _median_seconds(product, device, repeats=1) for _ in range(60)]
    return max(rates)


def _stock_update(model: Any, batches: list[Any], config: TrainConfig, device: torch.device) -> Callable[..., Any]:
    """open_clip's model, loss and optimizer, in the order of its trainer."""
    for [batch] in batches:
        batch["images"] = (batch["images"].permute(0, 3, 1, 2) / 127.5 - 1).contiguous()
    optimizer, dense_loss = (
        torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True),
        open_clip.ClipLoss(cache_labels=True),
    )

    def loss_of(images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return dense_loss(*model(images, tokens))

    forward = torch.compile(loss_of) if config.torchcompile else loss_of

    def update(micro_batches: list[Any], _step: int, _lr: float) -> None:
        optimizer.zero_grad()
        with autocast(device, compute_dtype(config.precision)):
            loss = forward(micro_batches[0]["images"], micro_batches[0]["tokens"])
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            model.logit_scale.clamp_(0, math.log(100))

    return update


def _median_seconds(action: Callable[[], object], device: torch.device, repeats: int) -> float:
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times = []
    for _ in range(repeats):
        finish()
        start = time.perf_counter()
        action()
        finish()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
