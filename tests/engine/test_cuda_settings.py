"""What a run changes in torch on CUDA. None of it needs a GPU to be set."""

import os
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from clipmill.distributed import World, join_world
from clipmill.engine.ddp import wrap_in_ddp
from clipmill.engine.deterministic import BACKWARD_ON_THE_CPU
from clipmill.engine.precision import cuda_kernels
from tests.support.gradients import assembled, first_batches
from tests.support.jobs import JOBS
from tests.support.processes import on_ranks
from tests.support.samples import TINY_VIT, tiny_model

CUDA, CPU = torch.device("cuda"), World(torch.device("cpu"))
B = "torch.backends"
SETTINGS = [
    *(f"{B}.{owner}fp32_precision" for owner in ("", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.")),
    *(f"{B}.mkldnn.matmul.fp32_precision", f"{B}.cuda.matmul.allow_tf32", f"{B}.cudnn.allow_tf32"),
    *(f"{B}.cudnn.benchmark", "torch.get_float32_matmul_precision()", "torch.get_deterministic_debug_mode()"),
    "os.environ.get('CUBLAS_WORKSPACE_CONFIG')",
]


def settings():
    def read(expression):
        try:
            return eval(expression, {"torch": torch, "os": os})
        except RuntimeError:
            return "raises"

    return {expression: read(expression) for expression in SETTINGS}


def around_runs(statement):
    exec(statement)
    before, inside, after = settings(), [], []
    for deterministic in (False, True):
        with cuda_kernels(CUDA, deterministic=deterministic):
            inside.append(settings())
        after.append(settings())
    return before, inside, after


@pytest.mark.parametrize(
    "statement",
    [
        "pass",
        f"{B}.fp32_precision = 'tf32'",
        f"{B}.cuda.matmul.fp32_precision = 'tf32'; {B}.cudnn.conv.fp32_precision = 'ieee'",
        f"{B}.cuda.matmul.allow_tf32 = True; {B}.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('medium'); torch.use_deterministic_algorithms(True, warn_only=True)",
    ],
)
def test_the_callers_settings_come_back_whichever_interface_set_them(statement):
    [(before, inside, after)] = on_ranks(None, around_runs, statement)
    assert after == [before, before]
    for seen, is_on in zip(inside, (True, False), strict=True):
        assert [seen[f"{B}.{owner}.allow_tf32"] for owner in ("cuda.matmul", "cudnn")] == [is_on] * 2
        assert seen[f"{B}.cudnn.conv.fp32_precision"] == ("tf32" if is_on else "ieee")


def train_with_the_new_interface(options):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    return assembled(options, CPU)[1].summary["image tower"]


def test_the_fast_paths_are_checked_for_a_caller_who_set_fp32_precision(runs):
    assert on_ranks(None, train_with_the_new_interface, runs.options) == ["fast"]


class Operators(TorchDispatchMode):
    """Records the calls."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


# The operators behind each entry of torch's list of those that raise on CUDA. Of NLLLoss, only the spatial one does.
RAISING = {
    "AvgPool3d": "avg_pool3d_backward",
    "AdaptiveAvgPool": "_adaptive_avg_pool.d_backward",
    "AdaptiveMaxPool2d": "adaptive_max_pool2d_backward",
    "MaxPool3d": "max_pool3d_with_indices_backward",
    "FractionalMaxPool": "fractional_max_pool.d_backward",
    "MaxUnpool": "max_unpool.d",
    "interpolate": r"_?upsample_\w*(linear|cubic)\w*_backward",
    "ReflectionPad": "reflection_pad.d_backward",
    "NLLLoss": "nll_loss2d_forward",
    "CTCLoss": "_ctc_loss_backward",
    "EmbeddingBag": "_embedding_bag_backward",
    "grid_sample": "grid_sampler_.d_backward",
    "put_": "put_?",
    **{name: f"{name}_?" for name in ("histc", "bincount", "median", "kthvalue", "cumsum", "scatter_reduce")},
    "resize_": "quantize_per_tensor",
}


def test_every_entry_of_torchs_list_is_watched_for():
    listed = torch.use_deterministic_algorithms.__doc__.split("will throw a\n")[-1].split("In addition")[0]
    entries = re.findall(r"\* :\w+:`([\w.]+)`", listed)
    assert len(entries) > 15
    assert [entry for entry in entries if not any(name in entry for name in RAISING)] == []


@pytest.mark.parametrize(
    "job", [pytest.param(job, marks=[] if job == "clipself" else pytest.mark.slow) for job in JOBS]
)
def test_no_operator_of_a_step_lacks_a_deterministic_kernel(runs, tmp_path, classes, job):
    options = runs.options | JOBS[job](tmp_path, classes) | {"accum_freq": 2, "kept_graphs": 1}
    plan, parts, loader = assembled(options | ({"unfreeze_blocks": -1} if job == "clipself" else {}), CPU)
    [batches] = first_batches(plan, loader, CPU)
    with Operators() as operators:
        parts.update(batches, 0, 1e-3)
    on_floats = (each for each, given in operators.calls if any(map(is_float, given)))
    names = {operator.overloadpacket.__name__ for operator in on_floats}
    raising = {name for name in names if re.fullmatch("|".join(RAISING.values()), name)}
    assert raising <= {f"{name}_backward" for name in BACKWARD_ON_THE_CPU}
    if job == "clipself":
        assert "upsample_bicubic2d_backward" in raising


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, (7, 5), mode="bicubic"),
        lambda x: F.interpolate(x, (7, 5), mode="bilinear", antialias=True),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.grid_sample(x, torch.linspace(-1, 1, 8).view(1, 2, 2, 2), align_corners=False),
    ],
    ids=["bicubic", "antialiased", "adaptive pooling", "grid_sample"],
)
def test_under_deterministic_the_cuda_kernel_of_such_a_backward_pass_is_the_cpus(function):
    loss = function(torch.arange(32.0).view(1, 2, 4, 4).requires_grad_()).square().sum()
    with Operators() as operators:
        loss.backward()
    [(operator, given)] = [call for call in operators.calls if "_backward" in call[0].__name__]
    kernels = torch._C._dispatch_dump(operator.name())
    with cuda_kernels(CUDA, deterministic=True), torch.no_grad():
        result = operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *given)
        torch.testing.assert_close(result, operator(*given), rtol=0, atol=0)
    assert torch._C._dispatch_dump(operator.name()) == kernels


def compiled_graphs(options):
    """Of a step alone, and of the same under DDP."""
    counts = []
    torch._dynamo.register_backend(lambda graph, _: counts.append(counts.pop() + 1) or graph.forward, name="counting")
    with join_world("cpu") as world:
        for under_ddp in (False, True):
            torch.compiler.reset()
            plan, parts, loader = assembled(options | {"torchcompile": True, "torchcompile_backend": "counting"}, world)
            [batches] = first_batches(plan, loader, world)
            if under_ddp:
                with torch.compiler.set_stance("force_eager"):
                    wrap_in_ddp(parts.update.grad_cache, world, batches, 0, static_graph=False)
            counts.append(0)
            parts.update.grad_cache(batches, 0)
    return counts


@pytest.mark.slow
def test_ddp_does_not_cut_a_compiled_block_of_a_real_width(runs, tmp_path):
    model = tiny_model(tmp_path, TINY_VIT | {"width": 512, "head_width": 64})
    [[alone, under_ddp]] = on_ranks(1, compiled_graphs, runs.options | {"model": model})
    assert alone > 0
    assert under_ddp == alone
