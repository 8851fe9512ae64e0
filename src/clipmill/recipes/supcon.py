"""Learning which pictures belong together, with the supervised contrastive loss on the image tower alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Batch, Objective, Outputs, Sampler
from clipmill.data.augment import Augment
from clipmill.data.samplers import GroupSampler
from clipmill.data.training_data import TrainingData
from clipmill.errors import InputError
from clipmill.evaluation.same_group import GROUP_RECALLS, SameGroupTask
from clipmill.evaluation.task import RunEvaluation
from clipmill.evaluation.task_factory import open_zero_shot_tasks
from clipmill.images.crop import describe_crop
from clipmill.images.decode import decode_image
from clipmill.losses.by_rows import supcon_loss
from clipmill.models.built_model import BuiltModel
from clipmill.recipes.adapting import adapt
from clipmill.recipes.recipe import Method, Recipe
from clipmill.sources.groups import GroupedSource, group_of, open_groups
from clipmill.sources.outfits import has_section, holds_groups
from clipmill.sources.records import Record, Team
from clipmill.terminal import log
from clipmill.towers.dual_encoder import Towers

_EXACT_IN_FLOAT32 = 1 << 24


class SupervisedContrastive(Objective):
    def __init__(self, towers: Towers, temperature: float) -> None:
        super().__init__()
        self.towers = towers
        self.temperature = temperature

    def forward(self, batch: Batch) -> Outputs:
        images, groups = self.towers.encode_images(batch["images"]), batch["groups"]
        halves = torch.stack([groups // _EXACT_IN_FLOAT32, groups % _EXACT_IN_FLOAT32], dim=1)
        return Outputs({"images": images, "groups": halves.to(images.dtype)}, {})

    def joint_loss(self, features: dict[str, Tensor], rows: range) -> Tensor:
        return supcon_loss(features["images"], features["groups"], self.temperature, rows)

    def sharding_units(self) -> list[nn.Module]:
        return self.towers.blocks()


@dataclass(frozen=True)
class _GroupTransform:
    augment: Augment
    max_pixels: int

    def sample(self, record: Record, seed: int) -> dict[str, Any]:
        return {"images": self.augment(decode_image(record.image, self.max_pixels), seed), "groups": group_of(record)}

    def collate(self, samples: Sequence[dict[str, Any]]) -> Batch:
        return default_collate(list(samples))

    def at_strength(self, strength: float) -> "_GroupTransform":
        return _GroupTransform(self.augment.at_strength(strength), self.max_pixels)


class _GroupedData(TrainingData):
    source: GroupedSource

    def sampler(self, config: TrainConfig) -> Sampler:
        assert config.items_per_group and config.global_batch_size, "the options are not resolved"
        return GroupSampler(self.source.starts, config.items_per_group, config.global_batch_size, config.seed)


def _open_data(config: TrainConfig, team: Team) -> TrainingData:
    limits: dict[str, Any] = {"fewest": config.items_per_group, "most_samples": config.max_train_samples}
    source = open_groups(config.train_data or "", config, team, section=config.section, **limits)
    return _GroupedData(source, [len(source)], None, source.shard_count, source.left_out)


def _open_evaluations(config: TrainConfig, team: Team) -> list[RunEvaluation]:
    """Without `--val-data`, a JSON object of groups gives its own validation section, if it has one."""
    evaluations, own = open_zero_shot_tasks(config, team), config.train_data or ""
    is_named = config.val_section != TrainConfig.model_fields["val_section"].default
    if path := config.val_data or ((is_named or has_section(own, config.val_section, config)) and own):
        names = {name: f"val_{name}" for name in GROUP_RECALLS}
        evaluations.append(RunEvaluation(SameGroupTask.open(path, config, team), config, config.val_frequency, names))
    elif holds_groups(own, config):
        log.info(f"note: {own} has no section {config.val_section!r} to evaluate on. Name one with --val-section.")
    return evaluations


def _build(config: TrainConfig, built: BuiltModel) -> Method:
    assert config.temperature, "the options are not resolved"
    for name, parameter in built.model.named_parameters():
        parameter.requires_grad_(not name.startswith(("logit_", "text_projection")))
    if not any((adapted := adapt(built, config)).parameter_groups):
        raise InputError("--lock-image leaves --recipe supcon nothing to train. Use --unfreeze-blocks.")
    groups = f"{config.groups_per_batch} a batch, {config.items_per_group} pictures of each"
    return Method(
        objective=SupervisedContrastive(adapted.towers, config.temperature),
        transform=_GroupTransform(Augment(config.aug_cfg, built.preprocess), config.max_image_pixels),
        parameter_groups=adapted.parameter_groups,
        chance_loss=lambda batch_size: math.log(batch_size - 1),
        summary=adapted.summary | {"groups": f"{groups}; temperature {config.temperature:g}"},
    )


def _describe_sample(config: TrainConfig, record: Record, seed: int) -> dict[str, Any]:
    shape = decode_image(record.image, config.max_image_pixels).shape
    return {
        "caption": f"group {group_of(record)}",
        "group": group_of(record),
        **describe_crop(shape, config.aug_cfg, seed),
    }


RECIPE = Recipe(lambda config, architecture: "supcon", _open_data, _open_evaluations, _build, _describe_sample)
