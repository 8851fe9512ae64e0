"""The pictures of a COCO file as a source, each with its checked boxes."""

import hashlib
import io
import os
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipmill.errors import DamagedSampleError, InputError, Problem, first_line, listing
from clipmill.images.decode import Pixels
from clipmill.recipes.regions.coco import UNKNOWN, CocoFile, Picture
from clipmill.sources.captions import json_fields
from clipmill.sources.file_list import Blob, FileList
from clipmill.sources.locator import Locator
from clipmill.sources.records import Record
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log, progress

# A box is left, top, right and bottom in pixels. A label is a place among the file's classes.
REGION = np.dtype([("box", np.float32, 4), ("label", np.int32), ("segment", np.int32)])
Regions = NDArray[np.void]

_REGIONS, _SEGMENTS = "annotated regions", "annotated segments"  # members that no tar has
_ROUNDING = 1.0  # pixels by which a box may cross the edge without remark
_EXAMPLES = 2
_MOST_RECORDED = 100_000


class AnnotatedPictures(FileList):
    """The regions of all pictures lie in one array, which forked workers share."""

    def __init__(self, origin: str) -> None:
        super().__init__(origin, needs_labels=False, needs_text=False)
        self._regions: Regions = np.empty(0, REGION)
        self._spans = np.empty((0, 2), np.int64)

    @property
    def region_count(self) -> int:
        return int(np.diff(self._spans).sum())

    def read(self, numbers: Sequence[int]) -> list[Record]:
        records = super().read(numbers)
        for place, (number, record) in enumerate(zip(numbers, records, strict=True)):
            more = {_REGIONS: self._regions[slice(*self._spans[number])].tobytes()} if len(self._spans) else {}
            if segments := json_fields(record.members).get("segments"):
                more[_SEGMENTS] = Blob(*segments).read()
            records[place] = record._replace(members={**record.members, **more})
        return records

    def attach(self, regions: Regions, spans: NDArray[np.int64]) -> None:
        self._regions, self._spans = regions, spans
        digest = hashlib.sha256(self.fingerprint.encode() + regions.tobytes() + spans.tobytes())
        self.fingerprint = digest.hexdigest()[:16]


def list_pictures(
    name: str, coco: CocoFile, max_fraction: float, root: str | None, root_flag: str, segments_root: str | None = None
) -> tuple[AnnotatedPictures, list[int]]:
    """Those that exist, and their places in the file. Given `segments_root`, each needs its panoptic PNG too."""
    path, source, kept = place_of(name), AnnotatedPictures(name), []
    locate = Locator([root] if root else _usual_roots(path), root_flag)
    locate_segments = Locator([segments_root], "--val-segm-root") if segments_root else None
    with progress(f"finding the images of {path.name}", len(coco.pictures)) as advance:
        for place, picture in enumerate(coco.pictures):
            where, before = f"{name}, image {picture.id}", len(source)
            try:
                blob, extras = _located(picture, locate), {"stated_size": picture.size}
                if locate_segments and not picture.segments_name:
                    raise DamagedSampleError("it has no panoptic annotation with a `file_name`")
                segments = {"segments": locate_segments(picture.segments_name or "")} if locate_segments else {}
                source.add(where, picture.name, blob, [], None, extras | segments)
            except DamagedSampleError as error:
                source.reject(where, str(error))
            kept += [place] * (len(source) - before)
            advance(1)
    source.finish()
    source.check(max_fraction)
    return source, kept


def add_regions(
    source: AnnotatedPictures, kept: list[int], coco: CocoFile, max_fraction: float, *, needs_labels: bool
) -> None:
    """Report the annotations that cannot be used, and refuse the file if they are too many."""
    if not len(coco.boxes) or (needs_labels and not coco.classes):
        lacking = "`categories`" if len(coco.boxes) else "`annotations` with `image_id` and `bbox`"
        raise InputError(f"{source.origin} has no {lacking}. Give a COCO or LVIS instance file, or a panoptic one.")
    pictures, boxes = coco.image_ids.places, coco.boxes
    sizes = np.array([picture.size or (np.inf, np.inf) for picture in coco.pictures], np.float32)[pictures]
    faults = {
        "its `image_id` is not among the images": pictures == UNKNOWN,
        "its `bbox` is not four numbers": ~np.isfinite(boxes).all(1),
        "its box is empty": (boxes[:, 2:] <= boxes[:, :2]).any(1),
        "its box is outside the image": (boxes[:, :2] >= sizes).any(1) | (boxes[:, 2:] <= 0).any(1),
        "its `category_id` is not among the categories": (coco.category_ids.places == UNKNOWN) & needs_labels,
    }
    is_sound = _report(source, coco, faults, max_fraction)
    crossing = np.flatnonzero(is_sound & ((boxes[:, :2] < -_ROUNDING) | (boxes[:, 2:] > sizes + _ROUNDING)).any(1))
    if len(crossing):
        log.warning(
            f"{len(crossing):,} of {len(boxes):,} boxes in {source.origin} cross the image's edge, and are cut "
            f"there. A `bbox` is left, top, width and height in pixels.{listing([_describe(coco, crossing[0])])}"
        )
    if boxes[is_sound].max() <= 2:
        raise InputError(
            f"No box in {source.origin} reaches beyond 2 pixels. Give `bbox` in pixels, not as fractions of the "
            "image size."
        )
    order = np.flatnonzero(is_sound)
    order = order[np.argsort(pictures[order], kind="stable")]
    regions = np.empty(len(order), REGION)
    regions["box"], regions["label"] = boxes[order], coco.category_ids.places[order]
    regions["segment"] = coco.segment_ids[order]
    spans = np.stack([np.searchsorted(pictures[order], kept, side) for side in ("left", "right")], axis=1)
    source.attach(regions, spans)
    if bare := int((spans[:, 0] == spans[:, 1]).sum()):
        log.info(
            f"note: {bare:,} of {len(source):,} images in {source.origin} have no box, and do not add to the loss."
        )


def regions_of(record: Record, pixels: Pixels) -> Regions:
    """Cut to the picture."""
    height, width, _ = pixels.shape
    stated = json_fields(record.members)["stated_size"]
    if stated and stated != [width, height]:
        raise DamagedSampleError(
            f"the image is {width} x {height}, but its boxes were drawn on {stated[0]} x {stated[1]}"
        )
    regions = np.frombuffer(record.members[_REGIONS], REGION).copy()
    regions["box"] = regions["box"].clip(0, [width, height] * 2)
    if (is_outside := (regions["box"][:, 2:] <= regions["box"][:, :2]).any(1)).any():  # the file gave no size
        raise DamagedSampleError(f"{is_outside.sum()} of its boxes lie outside the image, of {width} x {height}")
    return regions


def segments_of(record: Record, pixels: Pixels) -> NDArray[np.int32] | None:
    """The segment id of each pixel, if the record has a panoptic PNG."""
    if _SEGMENTS not in record.members:
        return None
    height, width, _ = pixels.shape
    try:
        # The colours are numbers, so none of `decode_image`'s care for how a picture looks applies.
        with Image.open(io.BytesIO(record.members[_SEGMENTS]), formats=["PNG"]) as image:
            if image.size != (width, height):
                raise ValueError(f"it is {image.width} x {image.height}, and the image {width} x {height}")
            colours = np.asarray(image.convert("RGB"), np.int32)
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises errors of nearly every type
        raise DamagedSampleError(f"its panoptic PNG cannot be used: {first_line(error)}") from None
    return colours[..., 0] | colours[..., 1] << 8 | colours[..., 2] << 16


def _usual_roots(path: Place) -> list[str]:
    """Where COCO keeps the pictures of `annotations/instances_val2017.json`, and where other tools do."""
    folder, split = path.parent, re.sub(r"^(instances|panoptic)_", "", path.stem)
    others = [folder.parent / split, folder / split, folder / "images", folder.parent / "images" / split]
    return [*(str(other) for other in others if other.is_dir()), str(folder), str(folder.parent), os.getcwd()]


def _located(picture: Picture, locate: Locator) -> Blob:
    if not picture.name:
        raise DamagedSampleError("it has neither `file_name` nor `coco_url`")
    return locate(picture.name)


def _report(
    source: FileList, coco: CocoFile, faults: dict[str, NDArray[np.bool_]], max_fraction: float
) -> NDArray[np.bool_]:
    """Returns which annotations have no fault."""
    is_sound, lines, found = np.ones(len(coco.boxes), bool), [], {}
    for reason, has_fault in faults.items():
        found[reason] = rows = np.flatnonzero(has_fault & is_sound)
        is_sound[rows] = False
        examples = "; ".join(_describe(coco, row) for row in rows[:_EXAMPLES])
        if len(rows):
            lines.append(f"{len(rows):,} where {reason}, such as {examples}")
    lost = int((~is_sound).sum())
    message = f"{lost:,} of {len(is_sound):,} annotations in {source.origin} are unusable:{listing(lines)}"
    if lost == len(is_sound):
        raise InputError(message)
    if lost > max_fraction * len(is_sound):
        raise InputError(f"{message}\nFix them, or raise --max-damaged-fraction to continue without them.")
    if lost:
        log.warning(f"{message}\nThey are left out.")
    for reason, rows in found.items():
        places = (f"{source.origin}, {_describe(coco, row)}" for row in rows[:_MOST_RECORDED])
        source.problems += [Problem("annotation", where, reason) for where in places]
    return is_sound


def _describe(coco: CocoFile, row: int | np.integer) -> str:
    left, top, right, bottom = coco.boxes[row].tolist()
    box = ", ".join(f"{number:g}" for number in (left, top, right - left, bottom - top))
    image, category = coco.image_ids.of(int(row)) or "none", coco.category_ids.of(int(row)) or "none"
    return f"annotation {row + 1:,} (image {image}, category {category}, bbox [{box}])"
