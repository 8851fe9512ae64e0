"""Choosing what trains, and at what multiple of the learning rate."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from clipmill.errors import InputError
from clipmill.options.common import CommonOptions
from clipmill.options.model import FineTuningOptions
from clipmill.towers.adapters import StockTower
from clipmill.towers.layer_groups import LayerGroups, is_norm, layer_groups
from clipmill.towers.lora import add_adapters
from clipmill.towers.tower import Side

_EVERY_GROUP = 1 << 30


@dataclass
class Trainable:
    locked: set[Side] = field(default_factory=set)  # the towers of which nothing trains but a new projection
    lr_scales: dict[Tensor, float] = field(default_factory=dict)  # 1 for any that is absent


def freeze_and_adapt(model: nn.Module, towers: Mapping[Side, StockTower], options: CommonOptions) -> Trainable:
    """Freezes parameters and adds LoRA adapters, in place."""
    chosen = Trainable()
    unlocked_text = options.lock_text_unlocked_layers if options.lock_text else _EVERY_GROUP
    unlocked = {"image": _unlocked_image_groups(options), "text": unlocked_text}
    rates = {"image": options.image_lr, "text": options.text_lr}
    decays = {"image": options.image_layer_decay, "text": options.text_layer_decay}
    is_plain = all(value is None for value in (*rates.values(), *decays.values(), options.lora_rank))
    if is_plain and min(unlocked.values()) == _EVERY_GROUP:
        return chosen
    for side, layers in layer_groups(model, towers).items():
        new = set(towers[side].projection.parameters() if options.vision_model else ())  # frozen, it would stay random
        for group in layers.groups[: max(0, len(layers.groups) - unlocked[side])]:
            _freeze([parameter for parameter in group if parameter not in new])
        if options.lora_rank:
            _adapt(layers, options.lora_rank, options.lora_alpha or options.lora_rank, side)
        if side == "text" and options.lock_text and not options.lock_text_freeze_layer_norm:
            for norm in _norms_in(model, layers):
                norm.requires_grad_()
        # open_clip's --lock-image lets the statistics move unless it is told otherwise.
        if side == "text" or options.lock_image_freeze_bn_stats or not options.lock_image:
            hold_statistics(n for n in _norms_in(model, layers) if not any(p.requires_grad for p in n.parameters()))
        rate = rates[side]
        for depth, group in enumerate(reversed(layers.groups)):
            scale = (1 if rate is None else rate / options.lr) * (decays[side] or 1) ** depth
            chosen.lr_scales |= dict.fromkeys(group, scale)
        if not any(parameter.requires_grad for parameter in layers.parameters if parameter not in new):
            chosen.locked.add(side)
    return chosen


def _unlocked_image_groups(options: FineTuningOptions) -> int:
    if options.lock_image:
        return options.lock_image_unlocked_groups
    return _EVERY_GROUP if options.unfreeze_blocks in (None, -1) else (options.unfreeze_blocks or 0) + 1


def _freeze(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(False)


def _adapt(layers: LayerGroups, rank: int, alpha: float, side: str) -> None:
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


def _norms_in(model: nn.Module, layers: LayerGroups) -> list[nn.Module]:
    own = set(layers.parameters)
    return [module for module in model.modules() if is_norm(module) and own.intersection(module.parameters())]


def hold_statistics(modules: Iterable[nn.Module]) -> None:
    """Of the BatchNorms among them."""
    for norm in modules:
        if getattr(norm, "track_running_stats", False):
            norm.register_forward_pre_hook(_use_stored_statistics)


def _use_stored_statistics(norm: nn.Module, _inputs: object) -> None:
    norm.training = False  # in a hook, because any call of `train()` on the model would undo it
