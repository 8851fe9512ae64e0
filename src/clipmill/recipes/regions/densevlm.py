"""DenseVLM: a region learns the classes that a teacher sees in it, and things are not pushed away from stuff."""

from dataclasses import dataclass

import torch
from torch import Tensor

from clipmill.contracts import Batch, Json, Outputs
from clipmill.distributed import World
from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import read_architecture
from clipmill.options.base import resolved
from clipmill.recipes.recipe import Method, Recipe
from clipmill.recipes.regions.class_maps import class_maps
from clipmill.recipes.regions.class_names import Vocabulary, read_vocabulary
from clipmill.recipes.regions.class_vectors import ClassVectors
from clipmill.recipes.regions.demos import DENSEVLM_DEMO
from clipmill.recipes.regions.losses import divergence
from clipmill.recipes.regions.options import DenseVlmOptions, RegionOptions
from clipmill.recipes.regions.region_data import classes_in_data, describe_sample, open_data, open_evaluations
from clipmill.recipes.regions.student import (
    RegionObjective,
    Student,
    check_student,
    embed_classes,
    region_footprint,
    require_dense_features,
)
from clipmill.recipes.regions.teachers import CropTeacher, DenseTeacher, Teacher
from clipmill.recipes.shared.teacher import build_teacher, teacher_options
from clipmill.towers.tower import ClipModel

_LOGIT_SCALE = 100


@dataclass(frozen=True)
class Classes:
    """One vocabulary, in each model's own embeddings."""

    student: ClassVectors
    teacher: ClassVectors
    is_thing: tuple[bool, ...]


class DenseVlm(RegionObjective):
    has_joint_loss = False

    def __init__(self, student: Student, built: BuiltModel, teacher: Teacher, classes: Classes, config: RegionOptions):
        super().__init__(student)
        self.teacher, self._threshold = teacher, resolved(config.confidence_threshold)
        self._built, self._classes, self._config = built, classes, config

    def set_up(self, model: ClipModel, world: World) -> None:
        classes, theirs = self._classes, self.teacher.built
        self.teacher.towers.to(world.device)
        self.teacher_classes = embed_classes(classes.teacher, theirs.model, theirs, world, self._config)
        self.student_classes = embed_classes(classes.student, model, self._built, world, self._config)
        self._is_thing = torch.tensor(classes.is_thing, device=world.device)
        self._things = self._is_thing.nonzero()[:, 0]

    def prepare(self, batch: Batch) -> Batch:
        targets = _logits(self.teacher(batch), self.teacher_classes)
        confidences, labels = targets.softmax(1).max(1)
        is_kept, is_thing = confidences > self._threshold, self._is_thing[labels]
        judged = {"targets": targets, "things": is_kept & is_thing, "stuff": is_kept & ~is_thing}
        return {name: batch[name] for name in ("images", "pictures", "boxes")} | judged

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {kind: batch[kind].sum() for kind in ("things", "stuff")}

    def forward(self, batch: Batch) -> Outputs:
        logits, targets = _logits(self.student(batch), self.student_classes), batch["targets"]
        among_things = divergence(logits[:, self._things], targets[:, self._things], batch["things"])
        return Outputs({}, {"things": among_things, "stuff": divergence(logits, targets, batch["stuff"])})


def _logits(regions: Tensor, classes: Tensor) -> Tensor:
    """In float32, since the scale would magnify bfloat16's rounding."""
    with torch.autocast("cuda" if regions.is_cuda else "cpu", enabled=False):
        return _LOGIT_SCALE * regions @ classes.T


def _open_classes(config: RegionOptions) -> Classes:
    # The starting model, as a teacher, has the student's text tower.
    own = config.class_embeddings
    theirs = config.teacher_class_embeddings or (None if config.distill_model else own)
    named = read_vocabulary(config.class_names) if config.class_names else None
    if not named and not (own and theirs and config.thing_classes is not None):
        named = classes_in_data(config)
    if not named and not (own and theirs):
        raise InputError(
            "--recipe densevlm needs classes. Give --class-names, a file with `name,thing` or `name,stuff` a line; "
            "or --class-embeddings, --teacher-class-embeddings and --thing-classes."
        )
    student = ClassVectors.open(named, config.class_template, own, "--class-embeddings")
    teacher = ClassVectors.open(named, config.class_template, theirs, "--teacher-class-embeddings")
    if len(student) != len(teacher):
        raise InputError(
            f"{student.origin} has {len(student):,} rows, and {teacher.origin} has {len(teacher):,}. "
            "They must embed the same classes."
        )
    if len(student) < 2:
        raise InputError("--recipe densevlm needs at least two classes. Add some to --class-names.")
    return Classes(student, teacher, _thing_flags(named, len(student), config.thing_classes))


def _thing_flags(named: Vocabulary | None, count: int, things: int | None) -> tuple[bool, ...]:
    if named and named.is_thing:
        if things is not None:
            raise InputError(f"{named.origin} says which classes are things already. Remove --thing-classes.")
        return named.is_thing
    if things is None or things > count:
        raise InputError(
            f"Say which of the {count:,} classes are things: end each line of --class-names with `,thing` or "
            f"`,stuff`, or put the things first and give their number, up to {count:,}, as --thing-classes."
        )
    return tuple(number < things for number in range(count))


def _choose_loss(config: RegionOptions, architecture: Json) -> str:
    check_student(config)
    classes, theirs = _open_classes(config), architecture
    classes.student.require_width(architecture["embed_dim"], config.model)
    if config.distill_model:
        theirs = read_architecture(teacher_options(config), cache_dir=config.cache_dir)
        if config.teacher_view == "dense":
            name, cure = f"The teacher {config.distill_model}", " Or pass --teacher-view crops."
            require_dense_features(teacher_options(config), name, config.cache_dir, cure)
    if "embed_dim" in theirs:  # a transformers model's shows once it is built
        classes.teacher.require_width(theirs["embed_dim"], f"the teacher {config.distill_model or config.model}")
    return "densevlm"


def _build(config: RegionOptions, built: BuiltModel) -> Method:
    classes = _open_classes(config)
    theirs = build_teacher(config, config.cache_dir) if config.distill_model else built.start()
    teacher = DenseTeacher(theirs) if config.teacher_view == "dense" else CropTeacher(theirs, config)
    things, view = sum(classes.is_thing), "its own cells" if config.teacher_view == "dense" else "crops"
    summary = {
        "teacher": f"{config.distill_model or 'the starting model'}, on {view}; using regions of confidence over "
        f"{config.confidence_threshold:g}",
        "classes": f"{things:,} things and {len(classes.is_thing) - things:,} stuff",
    }
    objective = DenseVlm(Student(built, config), built, teacher, classes, config)
    # What guessing loses depends on the teacher, so no value marks it.
    return objective.as_method(config, lambda _: 0.0, summary, teacher.crop_size)


RECIPE = Recipe(
    _choose_loss,
    open_data,
    open_evaluations,
    _build,
    describe_sample,
    illustrate=class_maps,
    options=DenseVlmOptions,
    footprint=region_footprint,
    demo=DENSEVLM_DEMO,
    has_joint_loss=False,
)
