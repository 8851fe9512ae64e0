"""A data set from outside the package as a source."""

import contextlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Protocol, cast, runtime_checkable

from PIL import Image

from clipmill.errors import InputError
from clipmill.images.visible import visible_rgb
from clipmill.options.import_paths import DATASET, create, import_object, outside_code
from clipmill.seeds import derive_seed
from clipmill.sources.captions import non_empty_texts
from clipmill.sources.records import Record

Picture = bytes | str | os.PathLike[str] | Image.Image
_ITEMS_IN_THE_FINGERPRINT = 16


@runtime_checkable
class Dataset(Protocol):
    """Images with captions, by number. For exact resuming, an item must be the same whenever it is read."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> tuple[Picture, str | Sequence[str]]:
        """An encoded image, its file or Pillow's image; and one caption or several."""


class ImportedSource:
    def __init__(self, name: str, parameters: Mapping[str, object], flag: str) -> None:
        path = name.removeprefix(DATASET)
        self._name = name
        self._dataset: Dataset = create(import_object(path, flag), (), parameters, flag, path)
        if not isinstance(self._dataset, Dataset):
            raise InputError(f"{flag} {name} must give an object with __len__ and __getitem__.")
        with outside_code(name):
            self._count = len(self._dataset)
        if not self._count:
            raise InputError(f"There are no samples in {name}.")
        spread = self.read(range(0, self._count, -(-self._count // _ITEMS_IN_THE_FINGERPRINT)))
        self.fingerprint = f"{derive_seed(self._count, *(record.members['json'].hex() for record in spread)):016x}"

    def __len__(self) -> int:
        return self._count

    def read(self, numbers: Sequence[int]) -> list[Record]:
        return list(map(self._record, numbers))

    def _record(self, number: int) -> Record:
        with outside_code(f"Item {number} of {self._name}"):
            item = self._dataset[number]
        parts: Sequence[object] = item if isinstance(item, tuple | list) else [item]
        picture, texts = parts if len(parts) == 2 else (None, None)
        texts = [texts] if isinstance(texts, str) else texts
        is_image = isinstance(picture, bytes | str | os.PathLike | Image.Image)
        if not (is_image and isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
            kinds = ", ".join(type(part).__name__ for part in parts[:4])
            raise InputError(
                f"Item {number} of {self._name} is ({kinds}). It must be an image (bytes, a path or Pillow's image) "
                "and a caption or a list of them."
            )
        captions = non_empty_texts(list(texts))
        members = {
            "txt": captions[0].encode() if captions else b"",
            "json": json.dumps({"captions": captions}).encode(),
        }
        with outside_code(f"The image of item {number} of {self._name}"):
            return Record(str(number), self._name, _encoded(cast(Picture, picture)), members)


def _encoded(picture: Picture) -> bytes:
    if isinstance(picture, bytes):
        return picture
    if isinstance(picture, Image.Image):
        encoded = io.BytesIO()
        with contextlib.suppress(OSError):  # Pillow decodes only now, and an empty image counts as damaged
            visible_rgb(picture).save(encoded, "PPM")  # no compression, so next to no work
        return encoded.getvalue()
    with open(picture, "rb") as file:
        return file.read()
