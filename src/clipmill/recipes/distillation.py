"""Distillation: the contrastive loss, plus a frozen teacher's opinion of which pairs match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Batch, Objective, Outputs
from clipmill.data.augment import Augment
from clipmill.data.pair_transform import PairTransform
from clipmill.errors import InputError
from clipmill.losses.by_rows import distillation_loss
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import build_model, teacher_options
from clipmill.sources.records import Record
from clipmill.towers.dual_encoder import Towers

_TEACHER = "teacher/"
_PARTS = ("images", "texts", "scale")


class Distilling(Objective):
    def __init__(self, student: Objective, teacher: Towers) -> None:
        super().__init__()
        self.student = student
        self._teacher = (teacher.eval().requires_grad_(False),)  # in a tuple, out of sight of DDP and FSDP

    def prepare(self, batch: Batch) -> Batch:
        [teacher] = self._teacher
        inputs = {name.removeprefix(_TEACHER): tensor for name, tensor in batch.items() if name.startswith(_TEACHER)}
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._teacher[0]._apply(fn)  # so that it moves to the device too
        return super()._apply(fn, recurse)


@dataclass(frozen=True)
class WithTeacher:
    """The same crop and caption, at each model's own size and in its own tokens."""

    student: PairTransform
    teacher: PairTransform

    def sample(self, record: Record, seed: int) -> tuple[Any, Any]:
        pixels, caption = self.student.read(record, seed)
        return (self.student.augment(pixels, seed), caption, seed), (self.teacher.augment(pixels, seed), caption, seed)

    def collate(self, samples: Sequence[tuple[Any, Any]]) -> Batch:
        own, theirs = zip(*samples, strict=True)
        return self.student.collate(own) | {
            _TEACHER + name: part for name, part in self.teacher.collate(theirs).items()
        }

    def at_strength(self, strength: float) -> "WithTeacher":
        return WithTeacher(self.student.at_strength(strength), self.teacher.at_strength(strength))


def build_teacher(config: TrainConfig) -> BuiltModel:
    built = build_model(teacher_options(config), cache_dir=config.cache_dir)
    if built.weights is None:
        raise InputError(f"The teacher {config.distill_model} has random weights. Give --distill-pretrained.")
    return built


def add_teacher(objective: Objective, transform: PairTransform, config: TrainConfig) -> tuple[Distilling, WithTeacher]:
    built = build_teacher(config)
    teacher = Towers(built.model, built.preprocess, built.tokenizer, fast=config.fast_towers)
    theirs = PairTransform(
        Augment(config.aug_cfg, built.preprocess), transform.read, built.tokenizer, teacher.arrange_text
    )
    return Distilling(objective, teacher), WithTeacher(transform, theirs)
