"""Every option of `clipmill train`."""

from typing import Literal

from pydantic import field_validator

from clipmill.config.captioning import CaptionOptions, CocaOptions, SearchOptions
from clipmill.config.regions import PanopticOptions, RegionOptions
from clipmill.options.base import Options, option
from clipmill.options.common import DEFINING_GROUPS, OTHER_GROUPS, CommonOptions
from clipmill.options.values import ImportPath, Location, PositiveAmount, PositiveCount

RecipeName = Literal["contrastive", "supcon", "clipself", "regionclip", "densevlm", "caption"]


class GroupOptions(Options):
    """Groups (--recipe supcon)"""

    group_key: str | None = option(None, "the column, member or JSON field with the group (default: the class)")
    groups_per_batch: PositiveCount | None = option(None, "(default: 32)")
    items_per_group: int | None = option(None, "pictures of each in a batch (default: 2)", ge=2)
    temperature: PositiveAmount | None = option(None, "(default: 0.07)")
    section: str = option("train", "of a JSON object of groups, the section to train on")
    val_section: str = option("val", "and the one to evaluate on")
    section_field: str = option("section", "a group's field with its section")
    folder_field: str = option("gender", "its field with the folder under images/")
    items_field: str = option("outfit", "its field with the items")


class TeacherOptions(Options):
    """Teacher"""

    distill_model: str | None = option(None, "a teacher, named as --model is")
    distill_pretrained: Location | None = option(None, "its tag or file of weights")


class TrainConfig(
    PanopticOptions,
    CocaOptions,
    SearchOptions,
    CaptionOptions,
    RegionOptions,
    GroupOptions,
    TeacherOptions,
    CommonOptions,
):
    """The options of a run. Each field is the flag of the same name."""

    recipe: RecipeName | ImportPath = option("contrastive", "the training method, or the import path of one")
    recipe_like: RecipeName | None = option(None, "whose options and defaults it takes (default: contrastive)")

    @field_validator("recipe", "recipe_like", mode="before")
    @classmethod
    def _our_spelling(cls, name: object) -> object:
        return "regionclip" if name == "region_clip" else name


_DEFINING = (*DEFINING_GROUPS, TeacherOptions, GroupOptions, RegionOptions, CaptionOptions, CocaOptions)
OPTION_GROUPS = (*_DEFINING, *OTHER_GROUPS, SearchOptions, PanopticOptions)
DEFINING_OPTIONS = tuple(name for group in _DEFINING for name in group.model_fields)
