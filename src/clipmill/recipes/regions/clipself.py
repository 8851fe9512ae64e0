"""CLIPSelf: a region's pooled cells learn the embedding that the starting model gives to a crop of it."""

from torch import Tensor

from clipmill.contracts import Batch, Json, Outputs
from clipmill.distributed import World
from clipmill.models.built_model import BuiltModel
from clipmill.recipes.recipe import Method, Recipe
from clipmill.recipes.regions.class_maps import class_maps
from clipmill.recipes.regions.demos import CLIPSELF_DEMO
from clipmill.recipes.regions.losses import cosine_distance
from clipmill.recipes.regions.options import ClipSelfOptions, RegionOptions
from clipmill.recipes.regions.region_data import describe_sample, open_data, open_evaluations
from clipmill.recipes.regions.student import RegionObjective, Student, check_student, region_footprint
from clipmill.recipes.regions.teachers import CropTeacher, Teacher
from clipmill.towers.tower import ClipModel


class ClipSelf(RegionObjective):
    has_joint_loss = False

    def __init__(self, student: Student, teacher: Teacher) -> None:
        super().__init__(student)
        self.teacher = teacher

    def set_up(self, model: ClipModel, world: World) -> None:
        self.teacher.towers.to(world.device)

    def prepare(self, batch: Batch) -> Batch:
        return {name: batch[name] for name in ("images", "pictures", "boxes")} | {"targets": self.teacher(batch)}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"regions": batch["pictures"].new_full((), len(batch["pictures"]))}

    def forward(self, batch: Batch) -> Outputs:
        return Outputs({}, {"regions": cosine_distance(self.student(batch), batch["targets"])})


def _choose_loss(config: RegionOptions, architecture: Json) -> str:
    check_student(config)
    return "clipself"


def _build(config: RegionOptions, built: BuiltModel) -> Method:
    teacher = CropTeacher(built.start(), config)
    objective = ClipSelf(Student(built, config), teacher)
    return objective.as_method(config, lambda _: 1.0, {"teacher": "the starting model, on crops"}, teacher.crop_size)


RECIPE = Recipe(
    _choose_loss,
    open_data,
    open_evaluations,
    _build,
    describe_sample,
    illustrate=class_maps,
    options=ClipSelfOptions,
    footprint=region_footprint,
    demo=CLIPSELF_DEMO,
    has_joint_loss=False,
)
