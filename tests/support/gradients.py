"""One step's raw gradients, by clipmill's engine and by open_clip's stock model and dense losses."""

import math

import open_clip
import torch
from open_clip.loss import ClipLoss, SigLipLoss
from PIL import Image
from torch.distributed.tensor import DTensor

from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.data.loader import StepLoader, read_rows
from clipmill.distributed import World, join_world
from clipmill.engine.ddp import wrap_in_ddp
from clipmill.engine.precision import cuda_kernels
from clipmill.recipes.lookup import find_recipe
from clipmill.run.build import build_run
from clipmill.run.folder import RunFolder
from clipmill.run.plan import plan_run


def assembled(options, world):
    config = resolve(merge_layers(("", options)))
    plan = plan_run(config, find_recipe(config), RunFolder.of(config), world)
    parts = build_run(plan, world)
    return plan, parts, StepLoader(plan.data.source, plan.data.sampler(plan.config), parts.method.transform)


def first_batches(plan, loader, world, steps=1):
    with loader.stream(range(steps), plan.split.micro_rows(world.rank), 0, world.device) as data:
        return [step.micro_batches for step in data]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def engine_gradients(cases, device="cpu", backend=None):
    """Runs on every rank. Returns the loss, the gradients and the towers' routes for each set of options."""
    results = []
    with join_world(device, backend, own_gpu_only=True) as world, cuda_kernels(world.device, deterministic=True):
        for options in cases:
            plan, parts, loader = assembled(options, world)
            [batches], grad_cache = first_batches(plan, loader, world), parts.update.grad_cache
            if world.is_distributed and not plan.config.fsdp:
                wrap_in_ddp(grad_cache, world, batches, 0, static_graph=parts.update.static_graph)
            loss = grad_cache(batches, 0)
            trained = [(name, p) for name, p in parts.built.model.named_parameters() if p.grad is not None]
            gradients = {name: whole(p.grad).cpu() for name, p in trained}
            results.append((float(loss), gradients, parts.method.summary))
    return results


class Reference:
    """open_clip alone, given the crops and captions that clipmill's plan chooses."""

    def __init__(self, options):
        self._plan, _, self._loader = assembled(options, World(torch.device("cpu")))
        self._siglip = options.get("siglip", False)
        start = {"init_logit_scale": math.log(10), "init_logit_bias": -10} if self._siglip else {}
        torch.manual_seed(self._plan.config.seed)
        self.model, _, self._normalise = open_clip.create_model_and_transforms(options["model"], **start)
        self._tokenizer = open_clip.get_tokenizer(options["model"])

    def loss(self, step):
        return (SigLipLoss() if self._siglip else ClipLoss())(*self.outputs(step))

    def outputs(self, step):
        loader, rows = self._loader, range(self._plan.split.global_size)
        samples = [
            sample for sample, _ in read_rows(loader.source, loader.sampler, step, rows, loader.transform.sample)
        ]
        images = torch.stack([self._normalise(Image.fromarray(crop.numpy())) for crop, _, _ in samples])
        return self.model(images, self._tokenizer([text for _, text, _ in samples]))

    def gradients(self):
        loss = self.loss(0)
        loss.backward()
        return loss.item(), {name: parameter.grad for name, parameter in self.model.named_parameters()}


def relative_error(ours, theirs):
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def assert_same_gradients(ours, theirs, tolerance=1e-5):
    """The loss, and each parameter's gradient by itself, so that a small one cannot hide behind a large one."""
    assert abs(ours[0] - theirs[0]) <= tolerance * theirs[0]
    assert ours[1].keys() == theirs[1].keys()
    errors = {name: relative_error(ours[1][name], gradient) for name, gradient in theirs[1].items()}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}
