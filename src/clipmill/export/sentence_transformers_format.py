"""sentence-transformers' folders, which that library writes around transformers' files."""

import tempfile
from pathlib import Path
from types import ModuleType

from PIL import Image
from torch import Tensor

from clipmill.errors import InputError
from clipmill.export import transformers_format
from clipmill.export.export_format import ExportFormat
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import is_siglip
from clipmill.models.transformers_files import transformers_errors

USAGE = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(folder)
similarities = model.similarity(model.encode(images), model.encode(texts))"""


def check(built: BuiltModel) -> None:
    _library()
    transformers_format.check(built)


def write(built: BuiltModel, folder: Path) -> None:
    library = _library()
    with tempfile.TemporaryDirectory() as plain:
        transformers_format.write(built, Path(plain))
        with transformers_errors("for sentence-transformers"):
            model = library.SentenceTransformer(plain, device="cpu")
            model[0].max_seq_length = built.tokenizer.context_length
            if is_siglip(built.architecture):  # it pools the last position, so the padding counts
                model[0].processing_kwargs = {"text": {"padding": "max_length"}}
            model.save(str(folder), create_model_card=False)


def embed(folder: Path, images: list[Image.Image], texts: list[str]) -> tuple[Tensor, Tensor]:
    with transformers_errors(str(folder)):
        model = _library().SentenceTransformer(str(folder), device="cpu")
        settings = {"convert_to_tensor": True, "show_progress_bar": False, "batch_size": 1}
        return model.encode(images, **settings), model.encode(texts, **settings)


def _library() -> ModuleType:
    try:
        import sentence_transformers
    except ImportError:
        raise InputError(
            "This format needs its library. Install clipmill with the [sentence-transformers] extra."
        ) from None
    return sentence_transformers


SENTENCE_TRANSFORMERS_FORMAT = ExportFormat("sentence-transformers", "modules.json", USAGE, check, write, embed)
