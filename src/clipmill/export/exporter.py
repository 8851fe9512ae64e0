"""An export is written aside, loaded again by its own library, and delivered only if it gives our embeddings."""

import tempfile
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from clipmill.errors import ClipmillError, InputError
from clipmill.export.card import Provenance, model_card
from clipmill.export.export_format import ExportFormat
from clipmill.export.onnx_format import ONNX_FORMAT
from clipmill.export.open_clip_format import OPEN_CLIP_FORMAT
from clipmill.export.sentence_transformers_format import SENTENCE_TRANSFORMERS_FORMAT
from clipmill.export.transformers_format import TRANSFORMERS_FORMAT
from clipmill.models.built_model import BuiltModel
from clipmill.models.naflex import takes_patches
from clipmill.registry import MODEL_KINDS
from clipmill.storage.files import entries_of, publish_copy
from clipmill.storage.urls import Place
from clipmill.towers.tower import evaluation_mode

TOLERANCE = 1e-4
_TEXTS = ["a", "A photo of 2 dogs, on the beach!", "naïve café 한국어", "very " * 600]
RECIPE_WEIGHTS = "recipe/parameters.safetensors"
# transformers reads whichever of these it finds, even if they are another model's.
_PREPROCESSING_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("processor_config.json", "preprocessor_config.json"),
)


def export_formats() -> dict[str, ExportFormat]:
    """By their names in `--format`."""
    formats = OPEN_CLIP_FORMAT, TRANSFORMERS_FORMAT, SENTENCE_TRANSFORMERS_FORMAT, ONNX_FORMAT
    general = {each.library: each for each in formats}
    return general | {name: resolve_name(path).export for name, path in MODEL_KINDS.items()}


def require_room(folder: Place, *, overwrite: bool) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder.")
    if not overwrite and folder.is_dir() and any(not entry.name.startswith(".") for entry in entries_of(folder)):
        raise InputError(f"{folder} is not empty. Choose another folder, or pass --overwrite.")


@torch.no_grad()
def require_expressible(built: BuiltModel, name: str) -> None:
    """Changes nothing, so that a run can ask before it trains."""
    if not built.is_dual_encoder and name != built.kind:
        raise InputError(f"{name} has no class for a {built.kind}. Export with --format {built.kind}.")
    if takes_patches(built.architecture) and not export_formats()[name].naflex_usage:
        raise InputError(
            f"--format {name} needs images of a fixed size. Export a NaFlex model with --format {built.kind}."
        )
    with evaluation_mode(built.model), torch.random.fork_rng(devices=[]):
        export_formats()[name].check(built)


@torch.no_grad()
def export(
    built: BuiltModel, library: str, folder: Place, provenance: Provenance, recipe_weights: dict[str, Tensor]
) -> float:
    """Replaces files of the same names. Returns the largest difference between the two libraries' embeddings."""
    require_expressible(built, library)
    layout = export_formats()[library]
    # At the model's own size, because each library resizes with its own rounding.
    draws = np.random.default_rng(0)
    images = [Image.fromarray(draws.integers(0, 256, (*built.preprocess["size"], 3), np.uint8)) for _ in range(2)]
    if takes_patches(built.architecture):
        layout = replace(layout, usage=layout.naflex_usage or layout.usage)
        images[0] = images[0].crop((0, 0, images[0].width, images[0].height // 3))
    with tempfile.TemporaryDirectory(prefix="clipmill-") as scratch:
        written = Path(scratch)
        layout.write(built, written)
        ours = layout.expected(built, images, _TEXTS)
        pairs = zip(ours, layout.embed(written, images, _TEXTS), strict=True)
        errors = torch.stack([(F.normalize(a) - F.normalize(b)).abs().max() for a, b in pairs])
        if not errors.max() <= TOLERANCE:
            raise ClipmillError(
                f"{library} does not give this model's embeddings: they differ by {errors[0]:.1e} for images and "
                f"{errors[1]:.1e} for texts. Nothing was written; try another --format."
            )
        if recipe_weights:
            (written / RECIPE_WEIGHTS).parent.mkdir()
            copies = {name: weight.contiguous().clone() for name, weight in recipe_weights.items()}
            save_file(copies, written / RECIPE_WEIGHTS, {"format": "pt"})
        (written / "README.md").write_text(model_card(provenance, layout), encoding="utf-8")
        _deliver(written, folder)
    return float(errors.max())


def _deliver(written: Path, folder: Place) -> None:
    """The markers go first and come last, so that no library takes a half-replaced folder for a model."""
    folder.mkdir(parents=True, exist_ok=True)
    markers = [each.marker for each in export_formats().values()]
    for name in (*markers, RECIPE_WEIGHTS, *_PREPROCESSING_FILES):  # an earlier export's would mix with this one
        (folder / name).unlink(missing_ok=True)
    for file in sorted((path for path in written.rglob("*") if path.is_file()), key=lambda path: path.name in markers):
        target = folder / file.relative_to(written).as_posix()
        target.parent.mkdir(parents=True, exist_ok=True)
        publish_copy(file, target)
