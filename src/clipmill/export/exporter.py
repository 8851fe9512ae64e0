"""An export is written aside, loaded again by its own library, and delivered only if it gives our embeddings."""

import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from clipmill.errors import ClipmillError, InputError
from clipmill.export.card import Provenance, model_card
from clipmill.models.built_model import BuiltModel
from clipmill.models.captioning.building import is_captioner
from clipmill.models.captioning.folder import DESCRIPTION
from clipmill.storage.files import entries_of, publish_copy
from clipmill.storage.urls import Place

TOLERANCE = 1e-4
_TEXTS = ["a", "A photo of 2 dogs, on the beach!", "naïve café 한국어", "very " * 600]
# By these a folder is recognised, so one that an earlier export left would bring its weights back.
_SIGNS = ("open_clip_config.json", "config.json", "modules.json", DESCRIPTION)


def require_room(folder: Place, *, overwrite: bool) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder.")
    if not overwrite and folder.is_dir() and any(not entry.name.startswith(".") for entry in entries_of(folder)):
        raise InputError(f"{folder} is not empty. Choose another folder, or pass --overwrite.")


@torch.no_grad()
def require_expressible(built: BuiltModel, library: str) -> None:
    """Changes nothing, so that a run can ask before it trains."""
    if is_captioner(built.architecture) and library != "captioner":
        raise InputError(f"{library} has no class for a captioner. Export with --format captioner.")
    was_training = built.model.training
    built.model.eval()
    with torch.random.fork_rng(devices=[]):
        _layout(library).check(built)
    built.model.train(was_training)


@torch.no_grad()
def export(built: BuiltModel, library: str, folder: Place, provenance: Provenance) -> float:
    """Replaces files of the same names. Returns the largest difference between the two libraries' embeddings."""
    require_expressible(built, library)
    layout = _layout(library)
    # At the model's own size, because each library resizes with its own rounding.
    draws = np.random.default_rng(0)
    images = [Image.fromarray(draws.integers(0, 256, (*built.preprocess["size"], 3), np.uint8)) for _ in range(2)]
    with tempfile.TemporaryDirectory(prefix="clipmill-") as scratch:
        written = Path(scratch)
        layout.write(built, written)
        ours = getattr(layout, "outputs", _embeddings)(built, images, _TEXTS)
        pairs = zip(ours, layout.embed(written, images, _TEXTS), strict=True)
        errors = torch.stack([(F.normalize(a) - F.normalize(b)).abs().max() for a, b in pairs])
        if not errors.max() <= TOLERANCE:
            raise ClipmillError(
                f"{library} does not give this model's embeddings: they differ by {errors[0]:.1e} for pictures and "
                f"{errors[1]:.1e} for texts. Nothing was written; try another --format."
            )
        (written / "README.md").write_text(model_card(provenance, library, layout.USAGE), encoding="utf-8")
        _deliver(written, folder)
    return float(errors.max())


def _embeddings(built: BuiltModel, images: list[Image.Image], texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    model = built.model.eval()
    return model.encode_image(torch.stack(list(map(built.transform, images)))), model.encode_text(
        built.tokenizer(texts)
    )


def _layout(library: str) -> ModuleType:
    return import_module(f"clipmill.export.{library.replace('-', '_')}_format")


def _deliver(written: Path, folder: Place) -> None:
    """The signs go first and come last, so that no library takes a half-replaced folder for a model."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in _SIGNS:
        (folder / name).unlink(missing_ok=True)
    for file in sorted((path for path in written.rglob("*") if path.is_file()), key=lambda path: path.name in _SIGNS):
        target = folder / file.relative_to(written).as_posix()
        target.parent.mkdir(parents=True, exist_ok=True)
        publish_copy(file, target)
