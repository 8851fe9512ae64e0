"""Blurring faces as DataComp does."""

import contextlib
import json
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from clipmill.errors import DamagedSampleError
from clipmill.images.decode import Pixels, orientation_of

FACE_FIELD = "face_bboxes"
_ROWS_IN_CACHE = 16

Boxes = NDArray[np.float64]  # rows of x_min, y_min, x_max, y_max, as fractions of the width and height


def parse_boxes(value: object, field: str) -> Boxes:
    """An empty list means that there is no face. Anything else that is not boxes means that nobody knows."""
    if value is None:
        raise DamagedSampleError(f"it has no {field}, so its faces cannot be blurred")
    with contextlib.suppress(TypeError, ValueError):
        rows = json.loads(value) if isinstance(value, str) else value  # a table's cell
        if isinstance(rows, list):
            boxes = np.array(rows, dtype=np.float64).reshape(len(rows), 4)
            # Detectors overshoot the edges a little; far beyond them, the unit must be pixels.
            if (np.abs(boxes - 0.5) <= 1.5).all() and (boxes[:, 2:] >= boxes[:, :2]).all():
                return boxes
    raise DamagedSampleError(f"its {field} is not a list of [x_min, y_min, x_max, y_max] in fractions")


def in_either_frame(boxes: Boxes, image: bytes) -> Boxes:
    """Nothing says whether a detector saw an EXIF-rotated picture upright or as stored, so cover both."""
    orientation = orientation_of(image)
    if orientation == 1:
        return boxes
    corners = boxes.reshape(-1, 2, 2)[..., :: -1 if orientation > 4 else 1]
    mirrored = [orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)]
    return np.concatenate([boxes, np.sort(np.where(mirrored, 1 - corners, corners), axis=1).reshape(-1, 4)])


def blur_boxes(pixels: Pixels, boxes: Boxes) -> Pixels:
    height, width, _ = pixels.shape
    corners = (boxes * [width, height, width, height]).astype(int)
    sides = (corners[:, 2:] - corners[:, :2]).max(axis=1)
    if not sides.any():
        return pixels
    grown = (corners + 0.1 * sides[:, None] * [-1, -1, 1, 1]).astype(int).clip(0, [width - 1, height - 1] * 2)
    mask = np.zeros((height, width, 1), np.float32)
    for left, top, right, bottom in grown:
        mask[top:bottom, left:right] = 1
    sigma = 0.1 * sides.max()
    radius = math.ceil(4 * sigma)
    # The blurred mask ends one radius from the boxes, and depends on nothing beyond two.
    (left, top), (right, bottom) = (grown[:, :2].min(0) - 2 * radius).clip(0), grown[:, 2:].max(0) + 2 * radius
    window = np.s_[top:bottom, left:right]
    image = np.divide(pixels[window], 255, dtype=np.float32)
    blurred, weight = gaussian_blur(image, sigma, radius), gaussian_blur(mask[window], sigma, radius)
    result = pixels.copy()
    result[window] = ((image * (1 - weight) + blurred * weight) * 255).clip(0, 255)
    return result


def gaussian_blur(image: NDArray[np.float32], sigma: float, radius: int) -> NDArray[np.float32]:
    """With mirrored edges. The sums have the order and precision of scipy's `gaussian_filter`, and so the same bits."""
    weights = np.exp(-0.5 / (sigma * sigma) * np.arange(-radius, radius + 1) ** 2)
    weights /= weights.sum()
    for _ in range(2):  # down the columns, and then down those of the transposed picture
        padded = np.pad(image.astype(np.float64, order="C"), [(radius, radius), (0, 0), (0, 0)], mode="reflect")
        shifts = np.moveaxis(sliding_window_view(padded, len(image), axis=0), -1, 1)
        blurred = np.empty(image.shape, np.float32)
        for top in range(0, len(image), _ROWS_IN_CACHE):
            rows = shifts[:, top : top + _ROWS_IN_CACHE]
            total = rows[radius] * weights[radius]
            for shift in range(radius):
                total += (rows[shift] + rows[-1 - shift]) * weights[shift]
            blurred[top : top + _ROWS_IN_CACHE] = total
        image = blurred.swapaxes(0, 1)
    return image
