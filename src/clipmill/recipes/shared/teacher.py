"""The frozen model that `--distill-model` names."""

import os

from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import build_model
from clipmill.models.footprint import Footprint, measure_footprint
from clipmill.models.naflex import takes_patches
from clipmill.options.model import ModelOptions
from clipmill.recipes.shared.options import TeacherOptions


def teacher_options(config: TeacherOptions) -> ModelOptions:
    if "/" in (name := config.distill_model or "") and os.path.exists(name):
        raise InputError(
            f"--distill-model {name} is a path. Give an export as local-dir:DIR or hf:DIR, "
            "or a model's name with its checkpoint as --distill-pretrained."
        )
    return ModelOptions(model=name, pretrained=config.distill_pretrained)


def build_teacher(config: TeacherOptions, cache_dir: str | None) -> BuiltModel:
    built = build_model(teacher_options(config), cache_dir=cache_dir)
    if takes_patches(built.architecture):
        raise InputError(f"{config.distill_model} is a NaFlex model, which cannot be a teacher. Choose another.")
    if built.weights is None:
        raise InputError(f"The teacher {config.distill_model} has random weights. Give --distill-pretrained.")
    return built


def teacher_footprint(config: TeacherOptions, cache_dir: str | None) -> Footprint | None:
    return measure_footprint(teacher_options(config), cache_dir) if config.distill_model else None
