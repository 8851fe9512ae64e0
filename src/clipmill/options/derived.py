"""What follows from the common options, and is needed before any recipe or model is loaded."""

from pathlib import Path

from clipmill.errors import InputError
from clipmill.options.base import Options, resolved
from clipmill.options.common import RecipeOptions
from clipmill.options.data import DataOptions
from clipmill.options.import_paths import is_import_path
from clipmill.options.model import ModelOptions
from clipmill.options.outputs import CheckpointOptions
from clipmill.registry import DEFAULT_RECIPE
from clipmill.storage.urls import Place, place_of


def run_folder(config: CheckpointOptions) -> Place:
    return place_of(config.output_dir) / resolved(config.name)


def upsampling_factors(config: DataOptions) -> list[float] | None:
    if config.train_data_upsampling_factors is None:
        return None
    sources = len((config.train_data or "").split("::"))
    try:
        factors = [float(part) for part in config.train_data_upsampling_factors.split("::")]
    except ValueError:
        factors = []
    if len(factors) != sources or not all(0 <= factor < 1e12 for factor in factors) or not any(factors):
        raise InputError(
            f"--train-data-upsampling-factors {config.train_data_upsampling_factors}: give {sources} "
            "number(s) joined by ::, one for each source of --train-data, none negative and not all zero."
        )
    return factors


def is_pretrained(config: ModelOptions) -> bool:
    """Whether the whole model starts from trained weights."""
    kind, _, place = config.model.partition(":")
    if config.pretrained or config.vision_model or kind == "hf-hub":
        return True
    if kind in ("hf", "local-dir") and Path(place).expanduser().is_dir():
        return any(path.suffix in (".safetensors", ".bin", ".pth") for path in Path(place).expanduser().glob("**/*"))
    return kind == "hf"


def recipe_family(config: RecipeOptions) -> str:
    """The built-in recipe whose options and defaults apply."""
    return (config.recipe_like or DEFAULT_RECIPE) if is_import_path(config.recipe) else config.recipe


def import_paths_in(config: Options) -> list[str]:
    """The code that the user has named, and so allowed."""
    return [value for _, value in config if isinstance(value, str) and is_import_path(value)]
