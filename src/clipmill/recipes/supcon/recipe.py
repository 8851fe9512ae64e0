"""Learning which pictures belong together, with the supervised contrastive loss on the image tower alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from clipmill.contracts import Batch, Json, Objective, Outputs, Sampler
from clipmill.data.augment import Augment
from clipmill.data.split import HELD_OUT
from clipmill.data.training_data import TrainingData
from clipmill.errors import InputError
from clipmill.evaluation.task import RunEvaluation
from clipmill.evaluation.task_factory import open_zero_shot_tasks
from clipmill.images.crop import describe_crop, enough_side
from clipmill.images.decode import decode_image
from clipmill.models.built_model import BuiltModel
from clipmill.options.base import resolved
from clipmill.options.common import CommonOptions
from clipmill.recipes.recipe import Method, Recipe
from clipmill.recipes.shared.adapt import adapt
from clipmill.recipes.supcon.group_sampler import GroupSampler
from clipmill.recipes.supcon.groups import GroupedSource, group_of, open_groups, split_groups
from clipmill.recipes.supcon.loss import supcon_loss
from clipmill.recipes.supcon.options import SupconOptions
from clipmill.recipes.supcon.outfits import has_section, holds_groups
from clipmill.recipes.supcon.same_group import GROUP_RECALLS, SameGroupTask
from clipmill.sources.records import Record, Team
from clipmill.terminal import log
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.tower import Collate


class SupervisedContrastive(Objective):
    one_row_per_sample = True

    def __init__(self, towers: Towers, temperature: float) -> None:
        super().__init__()
        self.towers = towers
        self.temperature = temperature

    def forward(self, batch: Batch) -> Outputs:
        return Outputs({"images": self.towers.features_of("image", batch), "groups": batch["groups"]}, {})

    def joint_loss(self, features: dict[str, Tensor], rows: range) -> Tensor:
        return supcon_loss(features["images"], features["groups"], self.temperature, rows)

    def sharding_units(self) -> list[nn.Module]:
        return self.towers.blocks()


@dataclass(frozen=True)
class _GroupTransform:
    augment: Augment
    max_pixels: int
    collate_images: Collate
    enough_side: int | None  # under --scaled-decoding

    def sample(self, record: Record, seed: int) -> tuple[Tensor, int]:
        return self.augment(decode_image(record.image, self.max_pixels, self.enough_side), seed), group_of(record)

    def collate(self, samples: Sequence[tuple[Tensor, int]]) -> Batch:
        images, groups = zip(*samples, strict=True)
        return self.collate_images(images) | {"groups": torch.tensor(groups)}

    def at_strength(self, strength: float) -> Self:
        return replace(self, augment=self.augment.at_strength(strength))


class _GroupedData(TrainingData):
    source: GroupedSource

    def sampler(self, config: CommonOptions) -> Sampler:
        assert isinstance(config, SupconOptions)
        items, batch_size = resolved(config.items_per_group), resolved(config.global_batch_size)
        return GroupSampler(self.source.starts, items, batch_size, config.seed)


def _open_data(config: SupconOptions, team: Team) -> TrainingData:
    fewest, most = resolved(config.items_per_group), config.max_train_samples
    source = open_groups(
        config.train_data or "", config, team, section=config.section, fewest=fewest, most_samples=most
    )
    return _GroupedData(source, [len(source)], None, source.shard_count, source.left_out)


def _open_evaluations(config: SupconOptions, team: Team) -> list[RunEvaluation]:
    """Without `--val-data`, a JSON object of groups gives its own validation section, if it has one."""
    evaluations, own = open_zero_shot_tasks(config, team), config.train_data or ""
    if config.val_fraction:
        return evaluations
    is_named = config.val_section != SupconOptions.model_fields["val_section"].default
    if path := config.val_data or ((is_named or has_section(own, config.val_section, config)) and own):
        evaluations.append(_validation(SameGroupTask.open(path, config, team), config))
    elif holds_groups(own, config):
        log.info(f"note: {own} has no section {config.val_section!r} to evaluate on. Name one with --val-section.")
    return evaluations


def _hold_out(config: SupconOptions, data: TrainingData, team: Team) -> tuple[TrainingData, RunEvaluation]:
    assert isinstance(data.source, GroupedSource)
    rest, held_out = split_groups(data.source, config, team)
    return replace(data, source=rest, sizes=[len(rest)]), _validation(SameGroupTask(HELD_OUT, held_out), config)


def _validation(task: SameGroupTask, config: SupconOptions) -> RunEvaluation:
    return RunEvaluation(task, config, config.val_frequency, {name: f"val_{name}" for name in GROUP_RECALLS})


def _build(config: SupconOptions, built: BuiltModel) -> Method:
    for name, parameter in built.model.named_parameters():
        parameter.requires_grad_(not name.startswith(("logit_", "text_projection")))
    if not any((adapted := adapt(built, config)).parameter_groups):
        raise InputError("--lock-image leaves --recipe supcon nothing to train. Use --unfreeze-blocks.")
    side = enough_side(built.preprocess["size"], config.aug_cfg) if config.scaled_decoding else None
    groups = f"{config.groups_per_batch} per batch, {config.items_per_group} images of each"
    return Method(
        objective=SupervisedContrastive(adapted.towers, resolved(config.temperature)),
        transform=_GroupTransform(
            Augment(config.aug_cfg, built.preprocess), config.max_image_pixels, adapted.towers.image.collate, side
        ),
        parameter_groups=adapted.parameter_groups,
        chance_loss=lambda batch_size: math.log(batch_size - 1),
        summary=adapted.summary | {"groups": f"{groups}; temperature {config.temperature:g}"},
        frozen_parts=[part for part in adapted.towers.frozen_parts if part.side == "image"],
    )


def _describe_sample(config: SupconOptions, record: Record, seed: int) -> Json:
    shape = decode_image(record.image, config.max_image_pixels).shape
    return {
        "caption": f"group {group_of(record)}",
        "group": group_of(record),
        **describe_crop(shape, config.aug_cfg, seed),
    }


RECIPE = Recipe(
    lambda config, architecture: "supcon",
    _open_data,
    _open_evaluations,
    _build,
    _describe_sample,
    options=SupconOptions,
    hold_out=_hold_out,
)
