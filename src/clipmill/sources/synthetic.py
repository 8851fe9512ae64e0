"""The data of `--dataset-type synthetic`, which tries a model or a cluster without any files."""

import io
import random

from PIL import Image

_SAMPLES = 1_000_000
_PICTURES = 256
_SIDE = 256


class SyntheticPairs:
    """A few smooth JPEGs over and over, each with a caption of its own, so that the loss can fall."""

    def __init__(self) -> None:
        self._pictures = [_picture(number) for number in range(_PICTURES)]

    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, number: int) -> tuple[bytes, str]:
        return self._pictures[number % _PICTURES], f"a synthetic picture with the number {number % _PICTURES}"


def _picture(seed: int) -> bytes:
    coarse, encoded = Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48)), io.BytesIO()
    coarse.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).save(encoded, "JPEG")
    return encoded.getvalue()
