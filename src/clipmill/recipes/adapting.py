"""A model's towers as the options want them trained. Recipes share this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from clipmill.config.train_config import TrainConfig
from clipmill.engine.optimizers import decay_groups, with_lr_scales
from clipmill.models.built_model import BuiltModel
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.freeze import freeze_and_adapt


@dataclass(frozen=True)
class Adapted:
    towers: Towers
    parameter_groups: list[dict[str, Any]]
    summary: dict[str, str]


def adapt(built: BuiltModel, config: TrainConfig, frozen: Iterable[nn.Module | Tensor] = ()) -> Adapted:
    """What a recipe wants `frozen` is so whatever the options say, with any adapters that it gets."""
    model = built.model
    trainable = freeze_and_adapt(model, config, built.preprocess["size"], built.tokenizer(["a photo"]))
    for part in frozen:
        part.requires_grad_(False)
    settings: dict[str, Any] = {"fast": config.fast_towers, "locked": trainable.locked, "one_bucket": config.fsdp}
    towers = Towers(model, built.preprocess, built.tokenizer, **settings)
    if config.torchcompile:
        towers.compile_blocks(backend=config.torchcompile_backend, mode=config.torchcompile_mode)
    groups = with_lr_scales(decay_groups(model, config.wd, config.wd_exclude), trainable.lr_scales)
    routes = {f"{side} tower": "locked; " * (side in trainable.locked) + route for side, route in towers.routes.items()}
    return Adapted(towers, groups, routes | {"trainable": count_trainable(list(model.parameters()), config.lora_rank)})


def count_trainable(parameters: list[Tensor], lora_rank: int | None) -> str:
    trained, total = sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)
    adapters = f", with adapters of rank {lora_rank}" if lora_rank else ""
    return f"{trained:,} parameters, or {trained / total:.1%}{adapters}"
