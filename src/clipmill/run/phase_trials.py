"""Trying a run's phases before step 1, so that a mistake in the last one does not wait until then."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from clipmill.checkpoint.discovery import ALONE
from clipmill.config.phases import in_phase
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Json
from clipmill.engine.flops import counting_flops
from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel, Skeleton
from clipmill.models.factory import build_skeleton
from clipmill.models.resize import Change, judge_saved_text, refuse_other_shapes, resize_weights
from clipmill.options.base import RawOptions
from clipmill.recipes.recipe import Recipe
from clipmill.run.build import prepare_method, prepare_model
from clipmill.run.plan import RunPlan
from clipmill.schedules import BatchSizes
from clipmill.terminal import log, muted
from clipmill.towers.adapters import stock_towers
from clipmill.towers.freeze import freeze_and_adapt

_ORDINARY_TOKEN = 3


def try_later_models(plan: RunPlan, built: BuiltModel) -> None:
    """Build each later phase's model and objective, one at a time. `built` is this phase's."""
    for later in plan.later:
        shapes, description = _shapes_of(built.model), built.describe()
        with in_phase(later.config, later.number), muted(log):  # the notes come when the phase begins
            built, _, _ = prepare_method(later, prepare_model(later, ALONE, description), None)
        with in_phase(later.config, later.number):
            size = description["preprocess_cfg"]["size"]
            _check_fit(built.model, shapes, Change(size, later.config.keep_text_positions))


def describe_phases(plan: RunPlan) -> tuple[Json, dict[str, str]]:
    """For a dry run, as JSON and as lines. This also checks that the weights fit each phase that they enter."""
    if not (plan.config.phases or plan.takes_over):
        return {}, {}
    checkpoint = plan.checkpoint
    described: list[Json] = []
    shapes: Mapping[str, Tensor] = checkpoint.contents["state_dict"] if checkpoint else {}
    size = checkpoint.facts.model["preprocess_cfg"]["size"] if checkpoint else None
    for number, phase in enumerate(plan.course.phases):
        config = TrainConfig.model_validate(phase.options)
        with in_phase(config, number), torch.random.fork_rng(devices=[]):
            skeleton, flops = _count_flops(config, plan.recipe)
            if number >= plan.number and not plan.recipe.own_model:  # whose skeleton guesses at some shapes
                _check_fit(skeleton.model, shapes, Change(size, config.keep_text_positions))
                shapes, size = _shapes_of(skeleton.model), skeleton.image_size
        # NaFlex steps all have about the tokens of one at the longest length, which is the skeleton's.
        batch_size = min(BatchSizes.of(phase.batch_size).sizes)
        counted = batch_size * (phase.last_step - phase.first_step) if skeleton.naflex else phase.samples
        described.append(
            phase.model_dump(include={"first_step", "last_step"})
            | {"samples": phase.samples, "global_batch_size": batch_size, "flops": flops * counted}
            | ({"naflex_seq_len": skeleton.naflex["seq_len"]} if skeleton.naflex else {})
            | {"image_size": skeleton.image_size, "context_length": skeleton.context_length}
            | {"first_lr": phase.schedule(phase.first_step), "last_lr": phase.schedule(phase.last_step - 1)}
        )
    if not plan.config.phases:
        return {}, {}
    total = sum(each["flops"] for each in described)
    phases = [each | {"flops_share": each["flops"] / total} for each in described]
    pairs = zip(phases, plan.config.phases, strict=True)
    return {"phases": phases}, {f"phase {n}": _line(*pair) for n, pair in enumerate(pairs, start=1)}


def _line(phase: Json, options: RawOptions) -> str:
    height, width = phase["image_size"]
    size = f"{height}x{width} pixels"
    if "naflex_seq_len" in phase:
        size = f"{phase['naflex_seq_len']:,} patches at the longest"
    data = f", on {options['train_data']}" if options.get("train_data") else ""
    return (
        f"{phase['flops_share']:.1%} of the FLOPs: steps {phase['first_step'] + 1:,} to {phase['last_step']:,}, "
        f"{phase['samples']:,} samples in batches of {phase['global_batch_size']:,}, {size}, "
        f"{phase['context_length']} tokens, lr {phase['first_lr']:.1e} to {phase['last_lr']:.1e}{data}"
    )


def _count_flops(config: TrainConfig, recipe: Recipe) -> tuple[Skeleton, float]:
    """Of the model's passes over one sample with a full caption."""
    with suppress(RuntimeError, NotImplementedError, InputError):  # some models' code looks at values
        return _count_flops_on("meta", config, recipe)
    return _count_flops_on("cpu", config, recipe)


def _count_flops_on(device: str, config: TrainConfig, recipe: Recipe) -> tuple[Skeleton, float]:
    own = recipe.own_model
    skeleton = own.build_skeleton(config, device) if own else build_skeleton(config, device, config.cache_dir)
    model, tokens = skeleton.model.train(), torch.full((2, skeleton.context_length), _ORDINARY_TOKEN)
    with torch.device(device):
        towers = stock_towers(model, skeleton.preprocess, tokens)
    freeze_and_adapt(model, towers, config)
    with counting_flops() as count:
        if skeleton.has_decoder:
            model(torch.zeros(len(tokens), 3, *skeleton.image_size, device=device), tokens.to(device))
        else:
            for tower in towers.values():
                tower.encode(tower.example_batch(tower.collate, len(tokens)))
    return skeleton, count.total / len(tokens)


def _shapes_of(model: nn.Module) -> dict[str, Tensor]:
    """Tensors that take no memory."""
    return {name: torch.zeros(()).expand(tensor.shape) for name, tensor in model.state_dict().items()}


def _check_fit(model: nn.Module, weights: Mapping[str, Tensor], change: Change) -> None:
    judge_saved_text(model, weights, change)
    refuse_other_shapes(model, resize_weights(model, weights, change), "the checkpoint that it continues from")
