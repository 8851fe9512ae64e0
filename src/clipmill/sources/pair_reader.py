"""A record's image and caption, as training sees them before augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from clipmill.images.blur import blur_boxes, in_either_frame, parse_boxes
from clipmill.images.crop import enough_side
from clipmill.images.decode import Pixels, decode_image
from clipmill.options.data import ReadOptions
from clipmill.sources.captions import Captions, json_fields
from clipmill.sources.records import Record


@dataclass(frozen=True)
class PairReader:
    captions: Captions
    max_pixels: int
    blur_field: str | None
    enough_side: int | None = None  # under --scaled-decoding

    @classmethod
    def from_options(cls, options: ReadOptions, size: Sequence[int] = ()) -> Self:
        """`size` is that of the crops, if they are to be made."""
        side = enough_side(size, options.aug_cfg) if size and options.scaled_decoding else None
        return cls(Captions.from_options(options), options.max_image_pixels, options.blur_field, side)

    def __call__(self, record: Record, seed: int) -> tuple[Pixels, str]:
        """Raises `DamagedSampleError`, also where faces should be blurred and their boxes are unknown."""
        caption = self.captions.choose(record, seed)
        return self.pixels_of(record), caption

    def pixels_of(self, record: Record) -> Pixels:
        pixels = decode_image(record.image, self.max_pixels, self.enough_side)
        if self.blur_field:
            boxes = parse_boxes(json_fields(record.members).get(self.blur_field), self.blur_field)
            pixels = blur_boxes(pixels, in_either_frame(boxes, record.image)) if len(boxes) else pixels
        return pixels
