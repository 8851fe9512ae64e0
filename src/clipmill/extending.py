"""The types that outside code needs to plug in a dataset, a decoder, a tokenizer or a whole recipe."""

from clipmill.contracts import Augmenting, Batch, Objective, Outputs, Transform
from clipmill.errors import DamagedSampleError
from clipmill.models.built_model import BuiltModel
from clipmill.models.captioning.parts import Decoder, DecoderSizes, State, Tokenizer
from clipmill.models.footprint import Footprint
from clipmill.options.base import Options
from clipmill.recipes.lookup import builtin_recipes
from clipmill.recipes.recipe import Demo, Evaluation, Method, OwnModel, Recipe
from clipmill.sources.imported import Dataset
from clipmill.sources.records import Record

RECIPES = builtin_recipes()

__all__ = [
    "RECIPES",
    "Augmenting",
    "Batch",
    "BuiltModel",
    "DamagedSampleError",
    "Dataset",
    "Decoder",
    "DecoderSizes",
    "Demo",
    "Evaluation",
    "Footprint",
    "Method",
    "Objective",
    "Options",
    "Outputs",
    "OwnModel",
    "Recipe",
    "Record",
    "State",
    "Tokenizer",
    "Transform",
]
