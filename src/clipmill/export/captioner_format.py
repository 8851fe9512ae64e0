"""clipmill's own layout for a captioner, which no other library has a class for."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel
from clipmill.models.captioning.building import is_captioner, rebuild_captioner
from clipmill.models.captioning.folder import read_captioner_folder, write_captioner
from clipmill.models.captioning.tokenizing import teacher_forcing

USAGE = """\
import clipmill

model, transform, tokenizer = clipmill.load(folder)
[tokens] = model.generate(transform(image)[None], beam_size=3)
print(tokenizer.decode(tokens))"""


def outputs(built: BuiltModel, images: list[Image.Image], texts: list[str]) -> tuple[Tensor, Tensor]:
    """What an export must reproduce: the encoder's vectors, and the decoder's states for the first picture."""
    image = built.model.eval().encode_image(torch.stack(list(map(built.transform, images))))
    states = built.model.text_decoder(teacher_forcing(built.tokenizer(texts))["inputs"], image[[0] * len(texts)])
    return image.flatten(1), states.flatten(1)


def check(built: BuiltModel) -> None:
    if not is_captioner(built.architecture):
        raise InputError("--format captioner is for the runs of --recipe caption. Choose another format.")


def write(built: BuiltModel, folder: Path) -> None:
    write_captioner(built, folder)


def embed(folder: Path, images: list[Image.Image], texts: list[str]) -> tuple[Tensor, Tensor]:
    description, weights = read_captioner_folder(folder)
    loaded = list(description["imports"].values())  # they were written a moment ago, from a model that has them
    return outputs(rebuild_captioner(description, weights, str(folder), loaded), images, texts)
