"""Going on from a checkpoint of open_clip's trainer, with its optimizer state and its place in the schedule."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from clipmill.checkpoint.contents import Checkpoint, restore_moments
from clipmill.checkpoint.download import fetch
from clipmill.checkpoint.open_clip_state import OpenClipState, read_open_clip_state
from clipmill.checkpoint.sharded import Moments
from clipmill.checkpoint.store import BEST, LATEST
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Json, TrainState
from clipmill.distributed import World
from clipmill.engine.library_optimizers import as_tensors, plain_kind, try_optimizer
from clipmill.errors import InputError, listing
from clipmill.models.factory import build_skeleton
from clipmill.options.base import resolved
from clipmill.options.common import CommonOptions
from clipmill.options.derived import recipe_family
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.registry import DEFAULT_RECIPE
from clipmill.schedules import Schedule
from clipmill.storage.urls import Place
from clipmill.terminal import log
from clipmill.towers.tower import LibraryModule

EPOCH_OF_OPEN_CLIP = "open_clip_epoch"  # in a checkpoint's facts of the data
_NOT_COMPARED = {"params", "lr", "weight_decay", "step", "foreach", "fused", "capturable", "max_lr_snapshot"}
_NOTABLE_CHANGE = 0.01
_MOST_WORKERS = 16  # open_clip rounds an epoch up to a batch for each of a rank's


def open_theirs(config: CommonOptions, path: Place, world: World) -> OpenClipState | None:
    """None for bare weights, and for a run of a kind that open_clip does not train."""
    if recipe_family(config) != DEFAULT_RECIPE or config.lora_rank:
        return None
    local = fetch(path, world)
    state = read_open_clip_state(path, local.path)
    world.gather(None)  # before its keeper deletes a download
    return state


def newest_of_theirs(config: CommonOptions, found: Sequence[Place], world: World) -> OpenClipState | None:
    """`found` are another trainer's checkpoints in the run folder, the oldest first."""
    if any(path.name == BEST for path in found):  # a run of ours would replace it
        return None
    newest = None
    for path in reversed(found):
        state = open_theirs(config, path, world) if path.name.startswith("epoch_") else None
        if state and not (newest and newest.epochs > state.epochs):
            newest = state
        if state and path.name != LATEST:  # that one is stale if --save-most-recent was dropped
            break
    return newest


def with_their_batch(config: TrainConfig, theirs: OpenClipState) -> TrainConfig:
    if not theirs.batch_size or config.global_batch_size:
        return config
    rank_size = config.batch_size or DEFAULT_BATCH_SIZE
    return config.model_copy(update={"global_batch_size": theirs.batch_size, "batch_size": rank_size})


def with_their_lengths(
    config: TrainConfig, theirs: OpenClipState | None, own: Checkpoint | None, world_size: int
) -> tuple[TrainConfig, Json]:
    """With open_clip's global batch, and its steps in an epoch, which it rounds. Also returns what checkpoints keep."""
    epoch = own.facts.data.get(EPOCH_OF_OPEN_CLIP) if own else None
    if theirs:
        config, rank_size = with_their_batch(config, theirs), config.batch_size or DEFAULT_BATCH_SIZE
        batch_size = config.global_batch_size or rank_size * world_size * config.accum_freq
        steps, rest = divmod(theirs.step, theirs.epochs)
        is_kept = not (rest or config.max_steps or config.total_samples)
        asked = config.train_num_samples
        epoch = {"asked": asked, "samples": steps * batch_size if is_kept else asked}
    if epoch and epoch["asked"] == config.train_num_samples:  # a later launch may ask for another length
        config = config.model_copy(update={"train_num_samples": epoch["samples"]})
    return config, {EPOCH_OF_OPEN_CLIP: epoch} if epoch else {}


def check_takeover(theirs: OpenClipState, config: CommonOptions, schedule: Schedule, asked_epoch: int) -> None:
    """`asked_epoch` is the number of samples that the options and the data give an epoch."""
    step, batch_size = theirs.step, resolved(config.global_batch_size)
    if theirs.batch_size not in (None, batch_size):
        raise _refusal(theirs, f"it has a global batch of {theirs.batch_size:,}, and this run {batch_size:,}")
    if step >= schedule.total_steps:
        raise _refusal(
            theirs, f"it has taken {step:,} steps, and this run has {schedule.total_steps:,}", "Raise --epochs"
        )
    moments_of(theirs, config)
    log.info(
        f"note: this run takes over from open_clip after step {step:,}, with the optimizer state of "
        f"{theirs.path}. The data order starts from the beginning, since open_clip does not store it."
    )
    changes = _changed_settings(theirs, config)
    ours = schedule(step - 1)
    if not math.isclose(ours, theirs.last_lr, rel_tol=_NOTABLE_CHANGE):
        offer = ". For a new warmup, add --rewarmup N" if ours > theirs.last_lr and not config.rewarmup else ""
        changes.append(
            f"the learning rate of step {step:,} was {theirs.last_lr:.3e}, and would now be {ours:.3e}{offer}"
        )
    steps, asked = step / theirs.epochs, asked_epoch / batch_size
    is_by_epochs = not (config.max_steps or config.total_samples)
    if is_by_epochs and abs(steps - asked) > max(_MOST_WORKERS, _NOTABLE_CHANGE * asked):
        changes.append(f"an epoch keeps its {steps:,.0f} steps, where this data and batch would give {asked:,.0f}")
    if changes:
        log.warning(f"The run continues with other settings than open_clip's:{listing(changes, len(changes))}")
    if "global_step" not in theirs.contents:
        log.info("note: as in open_clip 4, position embeddings get no weight decay from here on.")


def restore_theirs(theirs: OpenClipState, config: CommonOptions, state: TrainState) -> None:
    """All but the weights."""
    restore_moments(state, moments_of(theirs, config))
    state.step = theirs.step
    if scaler := theirs.contents.get("scaler"):
        counters = {"loss_scale": torch.tensor(scaler["scale"]), "clean_steps": torch.tensor(scaler["_growth_tracker"])}
        state.loss_scaler.load_state_dict(counters, strict=False)


def moments_of(theirs: OpenClipState, config: CommonOptions) -> Moments:
    """By name, and in the form that this run's optimizer keeps."""
    model = _as_open_clip_trained_it(config)
    if (states := theirs.states_by_name(model, config)) is None:
        cure = "Give the model, --siglip, --lock, --wd-exclude and layer decay flags of that run"
        raise _refusal(theirs, "its optimizer has other parameters than this run's", cure)
    other_optimizer = _refusal(theirs, f"its optimizer is not {config.opt}", "Give the --opt flags of that run")
    if config.opt == "muon":
        raise other_optimizer
    ours = {
        plain_kind(kind): (kind, each) for state in try_optimizer(config).state.values() for kind, each in state.items()
    }
    try:
        saved = {name: as_tensors(*pair) for name, pair in states.items()}
    except TypeError:
        raise other_optimizer from None
    if {plain_kind(kind) for state in saved.values() for kind in state} != ours.keys():
        raise other_optimizer

    def converted(kind: str, tensor: Tensor, parameter: Tensor) -> tuple[str, Tensor]:
        own_kind, example = ours[plain_kind(kind)]
        return own_kind, (tensor.reshape(()) if tensor.numel() == 1 > parameter.ndim else tensor).to(example.dtype)

    return {
        name: dict(converted(kind, tensor, model.get_parameter(name)) for kind, tensor in state.items())
        for name, state in saved.items()
    }


def _as_open_clip_trained_it(config: CommonOptions) -> nn.Module:
    """Without weights. It is locked by open_clip's rules, which are not quite ours."""
    model: LibraryModule = None
    with suppress(RuntimeError, NotImplementedError, InputError):  # some models' code looks at values
        model = build_skeleton(config, "meta", config.cache_dir).model
    if model is None:
        with torch.random.fork_rng(devices=[]):
            model = build_skeleton(config, "cpu", config.cache_dir).model
    if config.siglip and model.logit_bias is None:
        model.logit_bias = nn.Parameter(torch.zeros(()))
    if config.lock_image and hasattr(model, "lock_image_tower"):
        model.lock_image_tower(unlocked_groups=config.lock_image_unlocked_groups)
    if config.lock_text and hasattr(model, "lock_text_tower"):
        with suppress(AssertionError):  # then open_clip cannot have trained with these flags
            model.lock_text_tower(config.lock_text_unlocked_layers, config.lock_text_freeze_layer_norm)
    return model


def _changed_settings(theirs: OpenClipState, config: CommonOptions) -> list[str]:
    """open_clip would have taken these from the checkpoint, whatever its flags said."""
    ours = try_optimizer(config).inner.param_groups[0] | {"weight decay": config.wd}
    before = theirs.groups[0] | {"weight decay": max(group["weight_decay"] for group in theirs.groups)}
    pairs = {key: (before[key], ours[key]) for key in sorted(before.keys() & ours.keys() - _NOT_COMPARED)}
    return [f"{key} was {old}, and is now {new}" for key, (old, new) in pairs.items() if _plain(old) != _plain(new)]


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _refusal(theirs: OpenClipState, reason: str, cure: str = "Undo that") -> InputError:
    return InputError(
        f"Cannot take over from open_clip's {theirs.path}: {reason}. "
        f"{cure}, or start at step 0 from its weights with --pretrained and another --name."
    )
