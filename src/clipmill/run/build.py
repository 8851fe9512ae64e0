"""Building the model, the recipe and the update that a plan calls for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor

from clipmill.checkpoint.download import fetch
from clipmill.contracts import Augmenting, Json, Objective, ParameterGroup, Patching, TrainState, Weights
from clipmill.data.views import FixedViews
from clipmill.distributed import World
from clipmill.engine.ema import EMA
from clipmill.engine.fsdp import WholeCopy, shard
from clipmill.engine.grad_cache import GradCache
from clipmill.engine.loss_scaler import LossScaler
from clipmill.engine.muon import with_muon
from clipmill.engine.optimizers import create_optimizer, decay_groups, with_fallback
from clipmill.engine.precision import compute_dtype
from clipmill.engine.update import Update
from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import build_model
from clipmill.models.resize import Change
from clipmill.models.weights import digest_of, load_weights
from clipmill.models.wise_ft import Blender
from clipmill.options.common import CommonOptions
from clipmill.options.optimization import TIMM
from clipmill.recipes.recipe import Beginning, Method
from clipmill.run.cached_features import CachedFeatures
from clipmill.run.export_model import check_export
from clipmill.run.plan import RunPlan
from clipmill.run.plan_summary import plan_summary
from clipmill.run.resume import check_pretrained, check_same_preprocessing, check_same_start, rebuild_start
from clipmill.run.takeover import restore_theirs
from clipmill.storage.urls import place_of
from clipmill.towers.blocks import repeated_blocks
from clipmill.towers.tower import ClipModel


@dataclass(frozen=True)
class BuiltRun:
    built: BuiltModel
    method: Method
    state: TrainState
    update: Update
    # Whole, with the given weights in place of its own, and blended as --alpha says.
    # Every rank calls this together, and may then use the result alone.
    evaluated_model: Callable[[Mapping[str, Tensor]], ClipModel]
    start_digest: str | None  # None if the run started from random weights
    summary: dict[str, str]


def build_run(plan: RunPlan, world: World) -> BuiltRun:
    config = plan.config
    built = prepare_model(plan, world)
    start_digest = _start_digest(plan, built, world)
    built, blend, method = prepare_method(plan, built, start_digest)
    if config.views:
        method = replace(method, transform=FixedViews(method.transform, config.views))
    weights = Weights(built.model, method.objective.to(world.device).train())
    is_sharded = config.fsdp and world.is_distributed
    copy = WholeCopy(built.model) if is_sharded or config.ema_decay else None

    def whole_model(replacements: Mapping[str, Tensor]) -> ClipModel:
        return copy(replacements) if copy and (is_sharded or replacements) else built.model

    def evaluated_model(replacements: Mapping[str, Tensor]) -> ClipModel:
        return blend(whole_model(replacements)) if blend else whole_model(replacements)

    cached = CachedFeatures(method.frozen_parts, plan, built, world)
    summary = _summary(plan, built, weights, world) | method.summary | cached.summary
    groups = _parameter_groups(config, method, weights)
    if is_sharded:
        groups = shard(method.objective, groups, world, config)
    update = _build_update(plan, method.objective, weights, create_optimizer(groups, config, world), world)
    state = TrainState(weights, update.optimizer, update.loss_scaler, ema=update.ema)
    if plan.checkpoint:
        plan.checkpoint.restore(state, plan.change)
    if plan.start.theirs:
        restore_theirs(plan.start.theirs, config, state)
    cached.start()
    if method.set_up:
        method.set_up(whole_model({}), world)
    return BuiltRun(built, method, state, update, evaluated_model, start_digest, summary)


def prepare_method(
    plan: RunPlan, built: BuiltModel, start_digest: str | None
) -> tuple[BuiltModel, Blender | None, Method]:
    built = replace(
        built, start=partial(_rebuild_start, plan, start_digest), recomputed_share=plan.split.recomputed_share
    )
    blend = _open_blender(plan, built)
    method = plan.recipe.build(plan.config, built)
    if plan.ramp and not isinstance(method.transform, Augmenting):
        raise InputError(f"--aug-ramp-start and --aug-ramp-epochs do not apply to --recipe {plan.config.recipe}.")
    if plan.naflex and not isinstance(method.transform, Patching):
        raise InputError(f"--recipe {plan.config.recipe} has a transform without `at_shape`, which NaFlex needs.")
    return built, blend, method


def device_name(world: World) -> str:
    return torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"


def prepare_model(plan: RunPlan, world: World, earlier: Json | None = None) -> BuiltModel:
    """Built and checked, with its starting weights unless a checkpoint is to replace them.

    For a later phase, whose checkpoint is still to come, `earlier` describes the model of the phase before.
    """
    config = plan.config
    torch.manual_seed(config.seed)
    if own := plan.recipe.own_model:
        stored = plan.checkpoint.facts.model if plan.checkpoint else earlier
        built = own.build(config, Beginning(plan.data, world, stored, plan.start.weights))
    else:
        built = _named_model(plan, world)
    if plan.checkpoint:
        check_same_preprocessing(built.preprocess, config, plan.checkpoint)
    check_export(config, built)
    if plan.split.recompute:
        built.model.set_grad_checkpointing()
    wants_sync = plan.recipe.syncs_batch_norm if config.use_bn_sync is None else config.use_bn_sync
    if wants_sync and world.device.type == "cuda" and world.is_distributed:
        convert_sync_batchnorm(built.model)  # torch's version would drop the activations inside timm's norms
    return built


def _parameter_groups(config: CommonOptions, method: Method, weights: Weights) -> list[ParameterGroup]:
    """The recipe's groups, and further ones for the parameters of its own that it did not place itself."""
    groups = method.parameter_groups
    placed = {parameter for group in groups for parameter in group["params"]}
    if lost := placed - set(weights.parameters().values()):
        raise InputError(
            f"--recipe {config.recipe} trains {len(lost)} parameter(s) outside its model and its objective, "
            "which would not be saved in checkpoints. Make them attributes of the objective."
        )
    if unplaced := set(weights.of_recipe().values()) - placed:
        further = decay_groups(method.objective, config.wd)
        further = [group | {"params": [p for p in group["params"] if p in unplaced]} for group in further]
        groups = [*groups, *(group for group in further if group["params"])]
    if config.opt_fallback_list and config.opt.startswith(TIMM):
        return with_fallback(groups, weights.model, config.opt_fallback_list)
    return with_muon(groups, repeated_blocks(weights.model)) if config.opt == "muon" else groups


def _build_update(
    plan: RunPlan, objective: Objective, weights: Weights, optimizer: torch.optim.Optimizer, world: World
) -> Update:
    config = plan.config
    dtype = compute_dtype(config.precision)
    static_graph = config.ddp_static_graph and plan.split.micro_batches == 1 and not config.fsdp
    grad_cache = GradCache(objective, world, plan.split, dtype, config.seed, plan.naflex)
    loss_scaler = LossScaler(scales_loss=dtype == torch.float16).to(world.device)
    ema = EMA(weights.parameters(), config.ema_decay, world.device) if config.ema_decay else None
    return Update(grad_cache, optimizer, loss_scaler, world, config.grad_clip_norm, static_graph, ema)


def _named_model(plan: RunPlan, world: World) -> BuiltModel:
    config, replaced = plan.config, bool(plan.checkpoint or plan.start.weights or plan.takes_over)
    built = build_model(config, siglip=bool(config.siglip), cache_dir=config.cache_dir, resuming=replaced)
    if plan.checkpoint:
        world.on_main(partial(check_same_start, config, plan.checkpoint))
    if not replaced:
        world.on_main(lambda: check_pretrained(config.pretrained, built))
    if plan.start.weights:
        local, change = fetch(place_of(plan.start.weights), world), Change(None, config.keep_text_positions)
        world.on_all(lambda: load_weights(built.model, str(local.path), change))
    return built


def _start_digest(plan: RunPlan, built: BuiltModel, world: World) -> str | None:
    if plan.checkpoint:
        return plan.checkpoint.facts.start_digest
    return world.on_main(lambda: digest_of(built.model)) if plan.start.weights or built.weights else None


def _summary(plan: RunPlan, built: BuiltModel, weights: Weights, world: World) -> dict[str, str]:
    config = plan.config
    parameters = sum(parameter.numel() for parameter in built.model.parameters())
    origin = "the checkpoint's" if plan.checkpoint else plan.start.weights or built.weights
    if not origin:
        has_own = config.pretrained_image or "hf_model_name" in built.architecture.get("text_cfg", ())
        origin = "random, except for towers that have pretrained weights" if has_own else "random"
    switches = [name for name in ("fsdp", "torchcompile", "deterministic") if getattr(config, name)]
    summary = plan_summary(plan) | {
        "model": f"{config.model}, {parameters / 1e6:,.1f} million parameters; weights: {origin}",
        "device": ", ".join([device_name(world), config.precision, f"{config.workers} worker(s) per rank", *switches]),
    }
    if own := sum(tensor.numel() for tensor in weights.of_recipe().values() if tensor.requires_grad):
        summary["recipe"] = f"{config.recipe}, which trains {own:,} parameters of its own"
    return summary


def _rebuild_start(plan: RunPlan, digest: str | None) -> BuiltModel:
    """Without a `digest` the run started from random weights, which its seed gives again."""
    config = plan.config
    earlier = plan.checkpoint.facts.config.get("pretrained") if plan.checkpoint else None
    likeliest = plan.start.weights or config.pretrained or earlier
    for weights in dict.fromkeys([likeliest, plan.start.origin or likeliest]):
        built, found = rebuild_start(config.model_copy(update={"pretrained": weights}), plan.course, config.cache_dir)
        if digest in (None, found):
            return built
    raise InputError(
        f"{likeliest or config.model} no longer has the weights that {plan.folder.path} started from, "
        "and the run still needs them. Put them back, or give a new --name."
    )


def _open_blender(plan: RunPlan, built: BuiltModel) -> Blender | None:
    if (alpha := plan.config.alpha) is not None and plan.recipe.own_model:
        raise InputError(f"--alpha does not apply to --recipe {plan.config.recipe}, which builds a model. Remove it.")
    if alpha is None or alpha == 1:
        return None
    if (start := built.start()).weights is None:
        raise InputError(
            "The run starts from random weights, so --alpha has no pretrained weights to interpolate with. Remove it."
        )
    return Blender(start.model, alpha)
