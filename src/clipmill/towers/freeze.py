"""Choosing what trains, and at what share of the learning rate."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.towers.layer_groups import Layers, is_norm, layers_of
from clipmill.towers.lora import add_adapters
from clipmill.towers.transformers_towers import projection_of

_EVERY_GROUP = 1 << 30


@dataclass
class Trainable:
    locked: set[str] = field(default_factory=set)  # the towers of which nothing trains but a new projection
    lr_scales: dict[Tensor, float] = field(default_factory=dict)  # 1 for any that is absent


def freeze_and_adapt(model: Any, config: TrainConfig, image_size: tuple[int, int], tokens: Tensor) -> Trainable:
    """Freezes parameters and adds adapters, in place. `tokens` is any caption, on the model's device."""
    chosen = Trainable()
    unlocked = {"image": _unlocked_image_groups(config), "text": _EVERY_GROUP}
    unlocked["text"] = config.lock_text_unlocked_layers if config.lock_text else _EVERY_GROUP
    rates = {"image": config.image_lr, "text": config.text_lr}
    decays = {"image": config.image_layer_decay, "text": config.text_layer_decay}
    is_plain = all(value is None for value in (*rates.values(), *decays.values(), config.lora_rank))
    if is_plain and min(unlocked.values()) == _EVERY_GROUP:
        return chosen
    for side, layers in layers_of(model, torch.zeros(1, 3, *image_size, device=tokens.device), tokens).items():
        new = set(projection_of(model, side) if config.vision_model else ())  # frozen, it would stay random
        for group in layers.groups[: max(0, len(layers.groups) - unlocked[side])]:
            _freeze([parameter for parameter in group if parameter not in new])
        if config.lora_rank:
            _adapt(layers, config.lora_rank, config.lora_alpha or config.lora_rank, side)
        if side == "text" and config.lock_text and not config.lock_text_freeze_layer_norm:
            for norm in _norms_in(model, layers):
                norm.requires_grad_()
        # open_clip's --lock-image lets the statistics move unless it is told otherwise.
        if side == "text" or config.lock_image_freeze_bn_stats or not config.lock_image:
            _hold_statistics(_norms_in(model, layers))
        rate = rates[side]
        for depth, group in enumerate(reversed(layers.groups)):
            share = (1 if rate is None else rate / config.lr) * (decays[side] or 1) ** depth
            chosen.lr_scales |= dict.fromkeys(group, share)
        if not any(parameter.requires_grad for parameter in layers.parameters if parameter not in new):
            chosen.locked.add(side)
    return chosen


def _unlocked_image_groups(config: TrainConfig) -> int:
    if config.lock_image:
        return config.lock_image_unlocked_groups
    return _EVERY_GROUP if config.unfreeze_blocks in (None, -1) else (config.unfreeze_blocks or 0) + 1


def _freeze(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(False)


def _adapt(layers: Layers, rank: int, alpha: float, side: str) -> None:
    """The blocks that would have trained get adapters instead. The projection trains as it is."""
    _freeze(layers.groups[0])
    pairs = [
        (block, group) for block, group in zip(layers.blocks, layers.groups[1:], strict=False) if group[0].requires_grad
    ]
    added = 0
    for block, group in pairs:
        _freeze(group)
        adapters = add_adapters(block, rank, alpha)
        group += adapters
        added += len(adapters)
    if pairs and not added:
        raise InputError(f"--lora-rank finds no linear layer in the {side} tower's blocks. Pass --lock-{side}.")


def _norms_in(model: nn.Module, layers: Layers) -> list[nn.Module]:
    own = set(layers.parameters)
    return [module for module in model.modules() if is_norm(module) and own.intersection(module.parameters())]


def _hold_statistics(norms: list[nn.Module]) -> None:
    for norm in norms:
        if getattr(norm, "track_running_stats", False) and not any(p.requires_grad for p in norm.parameters()):
            norm.register_forward_pre_hook(_use_stored_statistics)


def hold_statistics(tower: nn.Module) -> None:
    """Of all its BatchNorms, whether or not their weights train."""
    for norm in tower.modules():
        if getattr(norm, "track_running_stats", False):
            norm.register_forward_pre_hook(_use_stored_statistics)


def _use_stored_statistics(norm: nn.Module, _inputs: Any) -> None:
    norm.training = False  # in a hook, because any call of `train()` on the model would undo it
