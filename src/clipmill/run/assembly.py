"""Building the model, the recipe and the update that a plan calls for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from clipmill.checkpoint.contents import AVERAGED_WEIGHTS, Checkpoint
from clipmill.checkpoint.download import fetch
from clipmill.contracts import TrainState
from clipmill.distributed import World
from clipmill.engine.ema import EMA
from clipmill.engine.fsdp import WholeCopy, shard
from clipmill.engine.grad_cache import GradCache
from clipmill.engine.loss_scaler import LossScaler
from clipmill.engine.muon import MuonWithAdamW, with_muon
from clipmill.engine.optimizers import AdamW
from clipmill.engine.precision import compute_dtype, is_emulated
from clipmill.engine.update import Update
from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import build_model
from clipmill.models.weights import digest_of, load_weights
from clipmill.recipes.recipe import Beginning, Method
from clipmill.run.export_model import check_export
from clipmill.run.plan import RunPlan
from clipmill.run.resume import check_pretrained, check_same_preprocessing, check_same_start
from clipmill.run.starting import open_blender, rebuild_start
from clipmill.storage.urls import place_of
from clipmill.terminal import log
from clipmill.towers.blocks import repeated_blocks


@dataclass(frozen=True)
class Assembly:
    built: BuiltModel
    method: Method
    state: TrainState
    update: Update
    # Whole, with the given weights in place of its own, and blended as --alpha says.
    # Every rank calls this together, and may then use the result alone.
    evaluated_model: Callable[[Mapping[str, Tensor]], nn.Module]
    start_digest: str | None  # None if the run started from random weights
    summary: dict[str, str]


def assemble(plan: RunPlan, world: World) -> Assembly:
    config = plan.config
    assert config.beta2 is not None and config.eps is not None, "the options are not resolved"
    built = _prepare_model(plan, world)
    check_export(config, built)
    start_digest = _start_digest(plan, built, world)
    built = replace(built, start=partial(rebuild_start, plan, start_digest))
    blend = open_blender(plan, built)
    method = plan.recipe.build(config, built)
    _require_stored(method, built, config.recipe)
    method.objective.to(world.device).train()
    shards = config.fsdp and world.is_distributed
    copy = WholeCopy(built.model) if shards or config.ema_decay else None

    def whole_model(weights: Mapping[str, Tensor]) -> nn.Module:
        return copy(weights) if copy and (shards or weights) else built.model

    def evaluated_model(weights: Mapping[str, Tensor]) -> nn.Module:
        return blend(whole_model(weights)) if blend else whole_model(weights)

    groups = method.parameter_groups
    groups = with_muon(groups, repeated_blocks(built.model)) if config.opt == "muon" else groups
    groups = shard(method.objective, groups, world) if shards else groups
    if config.fsdp and not shards:
        log.info("note: in a single process, --fsdp changes only the form of the checkpoints.")

    dtype = compute_dtype(config.precision)
    if not config.precision.startswith(("amp", "fp32")):
        log.info(f"note: --precision {config.precision} computes in {dtype}, but the weights stay in float32.")
    if is_emulated(world.device, dtype):
        log.warning(
            f"This CPU has no instructions for {dtype}, so --precision {config.precision} is several times slower "
            "than float32, or worse. Pass --precision fp32."
        )
    guard = LossScaler(scales_loss=dtype == torch.float16).to(world.device)
    kind = MuonWithAdamW if config.opt == "muon" else AdamW
    optimizer = kind(groups, betas=(config.beta1, config.beta2), eps=config.eps, fused=True)
    average = EMA(built.model, config.ema_decay, world.device) if config.ema_decay else None
    state = TrainState(built.model, optimizer, guard, average=average)
    if plan.checkpoint:
        _mention_changed_average(config.ema_decay, plan.checkpoint)
        plan.checkpoint.restore(state)
    if method.set_up:
        method.set_up(whole_model({}), world)

    static_graph = config.ddp_static_graph and plan.split.micro_batches == 1 and not config.fsdp
    if config.ddp_static_graph and not static_graph:
        log.info("note: --ddp-static-graph has no effect with accumulation or --fsdp.")
    grad_cache = GradCache(method.objective, world, plan.split, dtype, config.seed)
    update = Update(grad_cache, optimizer, guard, world, config.grad_clip_norm, static_graph, average)
    summary = _summary(plan, built, world) | method.summary
    return Assembly(built, method, state, update, evaluated_model, start_digest, summary)


def device_name(world: World) -> str:
    return torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"


def _prepare_model(plan: RunPlan, world: World) -> BuiltModel:
    config = plan.config
    torch.manual_seed(config.seed)
    if own := plan.recipe.own_model:
        stored = plan.checkpoint.facts.model if plan.checkpoint else None
        built = own.build(config, Beginning(plan.data, world, stored, plan.starting_weights))
    else:
        built = _named_model(plan, world)
    if plan.checkpoint:
        check_same_preprocessing(built.preprocess, plan.checkpoint)
    if plan.split.recompute:
        built.model.set_grad_checkpointing()
    if config.use_bn_sync and world.device.type != "cuda":
        log.info("note: --use-bn-sync has no effect on the CPU, where SyncBatchNorm does not exist.")
    wants_sync = plan.recipe.syncs_batch_norm if config.use_bn_sync is None else config.use_bn_sync
    if wants_sync and world.device.type == "cuda" and world.is_distributed:
        convert_sync_batchnorm(built.model)  # torch's version would drop the activations inside timm's norms
    return built


def _require_stored(method: Method, built: BuiltModel, recipe: str) -> None:
    trained = {parameter for group in method.parameter_groups for parameter in group["params"]}
    if lost := trained - set(built.model.parameters()):
        raise InputError(
            f"--recipe {recipe} trains {len(lost)} parameter(s) outside its model, which no checkpoint would hold."
        )


def _named_model(plan: RunPlan, world: World) -> BuiltModel:
    config, replaced = plan.config, bool(plan.checkpoint or plan.starting_weights)
    built = build_model(config, siglip=bool(config.siglip), cache_dir=config.cache_dir, resuming=replaced)
    if plan.checkpoint:
        world.on_main(partial(check_same_start, config, plan.checkpoint))
    if not replaced:
        world.on_main(lambda: check_pretrained(config.pretrained, built))
    if plan.starting_weights:
        local = fetch(place_of(plan.starting_weights), world)
        world.on_all(lambda: load_weights(built.model, str(local.path)))
    return built


def _start_digest(plan: RunPlan, built: BuiltModel, world: World) -> str | None:
    if plan.checkpoint:
        return plan.checkpoint.facts.start_digest
    return world.on_main(lambda: digest_of(built.model)) if plan.starting_weights or built.weights else None


def _mention_changed_average(decay: float | None, checkpoint: Checkpoint) -> None:
    if decay and AVERAGED_WEIGHTS not in checkpoint.contents:
        log.info(f"note: the average of the weights begins now, after step {checkpoint.step:,}.")
    elif not decay and AVERAGED_WEIGHTS in checkpoint.contents:
        log.warning(
            f"{checkpoint.path} has an average of the weights, which later checkpoints will lack. "
            f"Pass --ema-decay {checkpoint.facts.config['ema_decay']} to keep it."
        )


def _summary(plan: RunPlan, built: BuiltModel, world: World) -> dict[str, str]:
    config = plan.config
    parameters = sum(parameter.numel() for parameter in built.model.parameters())
    fresh = (
        "random, but for towers that bring their own" if config.pretrained_image or _has_hf_text(built) else "random"
    )
    weights = "the checkpoint's" if plan.checkpoint else plan.starting_weights or built.weights or fresh
    switches = [name for name in ("fsdp", "torchcompile", "deterministic") if getattr(config, name)]
    return plan.summary() | {
        "model": f"{config.model}, {parameters / 1e6:,.1f} million parameters; weights: {weights}",
        "device": ", ".join([device_name(world), config.precision, f"{config.workers} worker(s) a rank", *switches]),
    }


def _has_hf_text(built: BuiltModel) -> bool:
    return "hf_model_name" in built.architecture.get("text_cfg", ())
