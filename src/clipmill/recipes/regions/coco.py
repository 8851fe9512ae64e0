"""COCO's and LVIS's instance files and COCO's panoptic ones, as arrays. Nothing here looks at a picture."""

import math
import re
from array import array
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipmill.errors import InputError
from clipmill.recipes.regions.class_names import Vocabulary, readable, thing_flag
from clipmill.sources.json_items import items_of_lists
from clipmill.storage.files import status_of
from clipmill.storage.urls import Place, place_of
from clipmill.text_files import open_text

UNKNOWN = -1
_CHUNK = 1 << 20
_NO_BOX = (math.nan,) * 4
# COCO's panoptic names carry these marks of how their classes were merged.
_BOOKKEEPING = re.compile(r"(-(other|merged|stuff))+$")


class Picture(NamedTuple):
    id: str
    name: str  # empty if the file gives none
    size: tuple[int, int] | None  # width and height, if it gives them
    segments_name: str | None  # of the panoptic PNG


@dataclass(frozen=True)
class CocoFile:
    """The arrays have a row for each annotation or segment, in the file's order."""

    pictures: list[Picture]
    classes: Vocabulary | None  # in ascending category id
    is_panoptic: bool
    boxes: NDArray[np.float32]  # left, top, right and bottom in pixels; NaN unless `bbox` is four numbers
    segment_ids: NDArray[np.int32]
    image_ids: "_Ids"
    category_ids: "_Ids"


class _Ids(NamedTuple):
    """What the annotations refer to."""

    spellings: list[str]  # the distinct ids
    mentions: NDArray[np.int32]  # for each annotation, a place in those
    places: NDArray[np.int32]  # and a place among the pictures or the classes, or UNKNOWN

    def of(self, annotation: int) -> str:
        return self.spellings[self.mentions[annotation]]


def read_coco(name: str, encoding: str | None = None) -> CocoFile | None:
    """None for another kind of data, COCO's captions included."""
    path = place_of(name)
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    return _parsed(name, status_of(name), encoding)


@lru_cache(maxsize=2)  # a run asks at several stages, and LVIS has a gigabyte
def _parsed(name: str, status: object, encoding: str | None) -> CocoFile | None:
    path = place_of(name)
    collector = _Collector(path)
    try:
        for key, item in items_of_lists(open_text(path, encoding, chunk=_CHUNK), name):
            if not collector.takes(key, item):
                return None
    except InputError:
        if collector.has_begun:
            raise
        return None  # a list or JSON Lines, perhaps; the reader of tables will judge it
    return collector.finish()


class _Collector:
    def __init__(self, path: Place) -> None:
        self._path = path
        self._pictures: dict[str, Picture] = {}
        self._categories: dict[str, tuple[str, bool]] = {}
        self._segment_names: dict[str, str] = {}
        self._boxes, self._segment_ids = array("f"), array("i")
        self._images, self._labels = _Mentions(), _Mentions()

    @property
    def has_begun(self) -> bool:
        return bool(self._pictures or self._categories or self._boxes)

    def takes(self, key: str, item: object) -> bool:
        """False as soon as the file proves to be of another kind."""
        if key not in ("images", "annotations", "categories"):
            return True
        fields = _fields(item)
        if key == "annotations" and "caption" in fields and "bbox" not in fields:
            return False
        if key == "annotations":
            self._add_annotation(fields)
        elif "id" not in fields and not self.has_begun:
            return False
        elif key == "images":
            self._add_picture(fields)
        else:
            self._add_category(fields)
        return True

    def finish(self) -> CocoFile | None:
        if not self._pictures:
            if self._categories and self._boxes:
                raise InputError(f"{self._path} has annotations, but no list of `images` with `id` and `file_name`.")
            return None
        order = sorted(self._categories, key=lambda id: (0, int(id), "") if _is_whole(id) else (1, 0, id))
        described = [self._categories[id] for id in order]
        names, flags = tuple(name for name, _ in described), tuple(flag for _, flag in described)
        boxes = np.frombuffer(self._boxes, np.float32).reshape(-1, 4)
        with np.errstate(over="ignore", invalid="ignore"):
            boxes[:, 2:] += boxes[:, :2]
        return CocoFile(
            [picture._replace(segments_name=self._segment_names.get(id)) for id, picture in self._pictures.items()],
            Vocabulary(str(self._path), names, flags) if order else None,
            bool(self._segment_names),
            boxes,
            np.frombuffer(self._segment_ids, np.int32),
            self._images.among(list(self._pictures)),
            self._labels.among(order),
        )

    def _add_picture(self, fields: dict[str, object]) -> None:
        id = self._new_id(fields, self._pictures, "images")
        # LVIS has only the address, which ends in the split's folder and the file.
        name = fields.get("file_name") or "/".join(str(fields.get("coco_url") or "").split("/")[-2:])
        width, height = (_whole_number(fields.get(side)) for side in ("width", "height"))
        self._pictures[id] = Picture(id, str(name).strip(), (width, height) if width and height else None, None)

    def _add_category(self, fields: dict[str, object]) -> None:
        id = self._new_id(fields, self._categories, "categories")
        name, flag = fields.get("name"), thing_flag(fields.get("isthing", True))
        name = "" if name is None else readable(_BOOKKEEPING.sub("", str(name)))
        if not name or flag is None:
            raise InputError(f"{self._path}: category {id} needs a `name`, and its `isthing` must be 1 or 0.")
        self._categories[id] = name, flag

    def _add_annotation(self, fields: dict[str, object]) -> None:
        image = _id(fields.get("image_id"))
        segments = fields.get("segments_info")
        if not isinstance(segments, list):
            self._add_region(image, fields, segment_id=0)
            return
        if image in self._segment_names:
            raise InputError(f"{self._path} has two panoptic annotations of image {image}. Keep one.")
        self._segment_names[image] = str(fields.get("file_name") or "").strip()
        for segment in map(_fields, segments):
            self._add_region(image, segment, _whole_number(segment.get("id")))

    def _add_region(self, image: str, fields: dict[str, object], segment_id: int) -> None:
        self._boxes.extend(_box(fields.get("bbox")))
        self._segment_ids.append(segment_id)
        self._images.add(image)
        self._labels.add(_id(fields.get("category_id")))

    def _new_id(self, fields: dict[str, object], earlier: Collection[str], section: str) -> str:
        id = _id(fields.get("id"))
        if not id or id in earlier:
            fault = f"repeats the id {id}" if id else "has no `id`"
            raise InputError(f"{self._path}: item {len(earlier) + 1:,} of `{section}` {fault}. Give each its own.")
        return id


class _Mentions:
    """An annotation may come before what it refers to."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._mentions = array("i")

    def add(self, id: str) -> None:
        self._mentions.append(self._numbers.setdefault(id, len(self._numbers)))

    def among(self, known: list[str]) -> _Ids:
        place_of_id = {id: place for place, id in enumerate(known)}
        places = np.array([place_of_id.get(id, UNKNOWN) for id in self._numbers], np.int32)
        mentions = np.frombuffer(self._mentions, np.int32)
        return _Ids(list(self._numbers), mentions, places[mentions])


def _fields(item: object) -> dict[str, object]:
    return item if isinstance(item, dict) else {}


def _id(value: object) -> str:
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return str(value)
    text = "" if value is None else str(value).strip()[:200]
    return text.removesuffix(".0") if _is_whole(text.removesuffix(".0")) else text


def _is_whole(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]+", text) is not None


def _whole_number(value: object) -> int:
    """0 for anything but a positive one."""
    text = _id(value)
    return int(text) if _is_whole(text) and 0 < int(text) < 2**31 else 0


def _box(value: object) -> tuple[float, ...]:
    try:
        return tuple(map(float, value)) if isinstance(value, list) and len(value) == 4 else _NO_BOX
    except (TypeError, ValueError, OverflowError):
        return _NO_BOX
