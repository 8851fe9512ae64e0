"""Distillation: the contrastive loss, plus frozen teachers' opinions of which pairs match."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from clipmill.contracts import Batch, Objective, Outputs, Transform
from clipmill.data.pair_transform import Pair, PairTransform
from clipmill.losses.distillation import Embedded, distillation_loss
from clipmill.losses.matryoshka import matryoshka_loss
from clipmill.recipes.contrastive.options import ContrastiveOptions
from clipmill.recipes.recipe import Method
from clipmill.recipes.shared.adapt import pair_transform
from clipmill.recipes.shared.teacher import build_teacher
from clipmill.sources.records import Record
from clipmill.towers.dual_encoder import Towers

TEACHER = "teacher/"  # before the names of a batch's entries that are not the student's


class Distillation(Objective):
    """The teachers' entries of a prepared batch go to the joint loss as features."""

    one_row_per_sample = True

    def __init__(self, student: Objective, config: ContrastiveOptions) -> None:
        super().__init__()
        self.student = student
        self.contrastive_weight, self.distillation_weight = config.distill_loss_weights
        self._matryoshka_dims = config.matryoshka_dims

    @abstractmethod
    def teachers_in(self, features: dict[str, Tensor]) -> list[Embedded]: ...

    def prepare(self, batch: Batch) -> Batch:
        return self.student.prepare(_own_part(batch)) | _teachers_part(batch)

    def forward(self, batch: Batch) -> Outputs:
        features, sums = self.student(batch)
        return Outputs(features | _teachers_part(batch), sums)

    def joint_loss(self, features: dict[str, Tensor], rows: range) -> Tensor:
        contrastive = self.student.joint_loss(features, rows) if self.contrastive_weight else 0
        teachers = self.teachers_in(features)

        def loss(images: Tensor, texts: Tensor) -> Tensor:
            return distillation_loss(Embedded(images, texts, features["scale"][0]), teachers, rows)

        distillation = matryoshka_loss(loss, features["images"], features["texts"], self._matryoshka_dims)
        return self.contrastive_weight * contrastive + self.distillation_weight * distillation

    def sharding_units(self) -> Sequence[nn.Module]:
        return self.student.sharding_units()

    def after_update(self) -> None:
        self.student.after_update()

    def gauges(self) -> dict[str, Tensor]:
        return self.student.gauges()


class LiveDistillation(Distillation):
    def __init__(self, student: Objective, config: ContrastiveOptions, teacher: Towers, scale: float) -> None:
        super().__init__(student, config)
        self._teacher = (teacher.eval().requires_grad_(False),)  # in a tuple, out of sight of DDP and FSDP
        self._scale = scale

    def prepare(self, batch: Batch) -> Batch:
        [teacher] = self._teacher
        inputs = {name.removeprefix(TEACHER): tensor for name, tensor in _teachers_part(batch).items()}
        if teacher.model.logit_scale.device != (device := next(iter(inputs.values())).device):
            teacher.to(device)
        features = {TEACHER + name: feature for name, feature in teacher.features(inputs).items()}
        return super().prepare(_own_part(batch) | features)

    def teachers_in(self, features: dict[str, Tensor]) -> list[Embedded]:
        return [Embedded(features[f"{TEACHER}images"], features[f"{TEACHER}texts"], self._scale)]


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
        for_teacher = {TEACHER + name: part for name, part in self.teacher.collate(theirs).items()}
        return self.student.collate(own) | for_teacher

    def at_strength(self, strength: float) -> "WithTeacher":
        return WithTeacher(self.student.at_strength(strength), self.teacher.at_strength(strength))


def with_live_teacher(method: Method, config: ContrastiveOptions) -> Method:
    assert isinstance(method.transform, PairTransform)
    built = build_teacher(config, config.cache_dir)
    teacher = Towers(built.model, built.preprocess, built.tokenizer, fast=config.fast_towers)
    [scale] = config.distill_logit_scale or [built.model.logit_scale.detach().exp().item()]
    objective = LiveDistillation(method.objective, config, teacher, scale)
    transform = WithTeacher(method.transform, pair_transform(config, built, teacher))
    return distilled(method, objective, transform, {"teacher": f"{config.distill_model}, logit scale {scale:.4g}"})


def distilled(method: Method, objective: Distillation, transform: Transform, summary: dict[str, str]) -> Method:
    contrastive, distillation = objective.contrastive_weight, objective.distillation_weight
    weights = {"distillation": f"{contrastive:g} x contrastive + {distillation:g} x distillation"}
    return replace(
        method,
        objective=objective,
        transform=transform,
        chance_loss=lambda size: contrastive * method.chance_loss(size) + distillation * math.log(size),
        summary=method.summary | summary | weights,
    )


def _own_part(batch: Batch) -> Batch:
    return {name: tensor for name, tensor in batch.items() if not name.startswith(TEACHER)}


def _teachers_part(batch: Batch) -> Batch:
    return {name: tensor for name, tensor in batch.items() if name.startswith(TEACHER)}
