"""A model's towers, frozen, adapted and compiled as the options say, with their parameter groups."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from clipmill.contracts import ParameterGroup
from clipmill.data.augment import Augment
from clipmill.data.pair_transform import PairTransform
from clipmill.engine.optimizers import decay_groups, with_lr_scales
from clipmill.models.built_model import BuiltModel
from clipmill.models.naflex import largest_size
from clipmill.options.common import CommonOptions
from clipmill.sources.pair_reader import PairReader
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.freeze import freeze_and_adapt


@dataclass(frozen=True)
class Adapted:
    towers: Towers
    parameter_groups: list[ParameterGroup]
    summary: dict[str, str]


def adapt(built: BuiltModel, config: CommonOptions, frozen: Iterable[nn.Module | Tensor] = ()) -> Adapted:
    """What a recipe wants `frozen` is so whatever the options say, with any adapters that it gets."""
    model = built.model
    trainable = freeze_and_adapt(model, built.stock_towers(), config)
    for part in frozen:
        part.requires_grad_(False)
    towers = Towers(
        model,
        built.preprocess,
        built.tokenizer,
        fast=config.fast_towers,
        locked=trainable.locked,
        is_sharded=config.fsdp,
        recomputed_share=built.recomputed_share,
    )
    if config.torchcompile:
        towers.image.compile_blocks(config)
        towers.text.compile_blocks(config)
    groups = with_lr_scales(decay_groups(model, config.wd, config.wd_exclude), trainable.lr_scales)
    routes = {
        f"{side} tower": f"locked; {route}" if side in trainable.locked else route
        for side, route in towers.routes.items()
    }
    return Adapted(towers, groups, routes | {"trainable": count_trainable(list(model.parameters()), config.lora_rank)})


def pair_transform(config: CommonOptions, built: BuiltModel, towers: Towers) -> PairTransform:
    augment = Augment(config.aug_cfg, built.preprocess)
    read = PairReader.from_options(config, largest_size(built.preprocess, config))
    return PairTransform(augment, read, built.tokenizer, towers.text.collate, towers.image.collate)


def count_trainable(parameters: list[Tensor], lora_rank: int | None) -> str:
    trained, total = sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)
    adapters = f", with adapters of rank {lora_rank}" if lora_rank else ""
    return f"{trained:,} parameters, or {trained / total:.1%}{adapters}"
