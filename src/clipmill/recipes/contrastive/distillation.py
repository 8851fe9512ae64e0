"""Distillation: the contrastive loss, plus a frozen teacher's opinion of which pairs match."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clipmill.contracts import Batch, Objective, Outputs
from clipmill.data.pair_transform import Pair, PairTransform
from clipmill.losses.by_rows import sum_over_rows
from clipmill.recipes.contrastive.options import ContrastiveOptions
from clipmill.recipes.shared.adapt import pair_transform
from clipmill.recipes.shared.teacher import build_teacher
from clipmill.sources.records import Record
from clipmill.towers.dual_encoder import Towers

_TEACHER = "teacher/"
_PARTS = ("images", "texts", "scale")


class Distillation(Objective):
    one_row_per_sample = True

    def __init__(self, student: Objective, teacher: Towers) -> None:
        super().__init__()
        self.student = student
        self._teacher = (teacher.eval().requires_grad_(False),)  # in a tuple, out of sight of DDP and FSDP

    def prepare(self, batch: Batch) -> Batch:
        [teacher] = self._teacher
        inputs = {name.removeprefix(_TEACHER): tensor for name, tensor in batch.items() if name.startswith(_TEACHER)}
        if teacher.model.logit_scale.device != (device := next(iter(inputs.values())).device):
            teacher.to(device)
        features = teacher.features(inputs)
        features["scale"] = teacher.model.logit_scale.exp().expand(len(features["images"]))
        own = {name: tensor for name, tensor in batch.items() if not name.startswith(_TEACHER)}
        return own | {_TEACHER + name: feature for name, feature in features.items()}

    def forward(self, batch: Batch) -> Outputs:
        features, sums = self.student(batch)
        return Outputs(features | {_TEACHER + name: batch[_TEACHER + name] for name in _PARTS}, sums)

    def joint_loss(self, features: dict[str, Tensor], rows: range) -> Tensor:
        student, teacher = (
            (features[f"{side}images"], features[f"{side}texts"], features[f"{side}scale"][0])
            for side in ("", _TEACHER)
        )
        return self.student.joint_loss(features, rows) + distillation_loss(student, teacher, rows)

    def sharding_units(self) -> Sequence[nn.Module]:
        return self.student.sharding_units()

    def after_update(self) -> None:
        self.student.after_update()

    def gauges(self) -> dict[str, Tensor]:
        return self.student.gauges()


@dataclass(frozen=True)
class WithTeacher:
    """The same crop and caption, at each model's own size and in its own tokens."""

    student: PairTransform
    teacher: PairTransform

    def sample(self, record: Record, seed: int) -> tuple[Pair, Pair]:
        pixels, caption = self.student.read(record, seed)
        return (self.student.augment(pixels, seed), caption, seed), (self.teacher.augment(pixels, seed), caption, seed)

    def collate(self, samples: Sequence[tuple[Pair, Pair]]) -> Batch:
        own, theirs = zip(*samples, strict=True)
        for_teacher = {_TEACHER + name: part for name, part in self.teacher.collate(theirs).items()}
        return self.student.collate(own) | for_teacher

    def at_strength(self, strength: float) -> "WithTeacher":
        return WithTeacher(self.student.at_strength(strength), self.teacher.at_strength(strength))


def add_teacher(
    objective: Objective, transform: PairTransform, config: ContrastiveOptions
) -> tuple[Distillation, WithTeacher]:
    built = build_teacher(config, config.cache_dir)
    teacher = Towers(built.model, built.preprocess, built.tokenizer, fast=config.fast_towers)
    return Distillation(objective, teacher), WithTeacher(transform, pair_transform(config, built, teacher))


def distillation_loss(
    student: tuple[Tensor, Tensor, Tensor], teacher: tuple[Tensor, Tensor, Tensor], rows: range
) -> Tensor:
    """Cross-entropy against the teacher's softmax, in both directions. Each side is images, texts and a scale."""

    def summed(own: slice) -> Tensor:
        ours, theirs = (
            torch.cat([scale * images[own] @ texts.T, scale * texts[own] @ images.T])
            for images, texts, scale in (student, teacher)
        )
        return -(theirs.detach().softmax(1) * ours.log_softmax(1)).sum()

    return sum_over_rows(summed, rows, len(student[0])) / (2 * len(student[0]))
