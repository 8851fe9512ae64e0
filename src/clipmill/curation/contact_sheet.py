"""One picture of what the model will see."""

import math
import random
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from clipmill.curation.inspection import Inspection
from clipmill.errors import DamagedSampleError
from clipmill.images.crop import crop_box
from clipmill.seeds import derive_seed
from clipmill.sources.pair_reader import PairReader
from clipmill.storage.files import publish

_COLUMNS, _ROWS = 8, 4
_CELL, _MARGIN, _CAPTION_HEIGHT = 224, 8, 50


def draw_contact_sheet(inspection: Inspection, path: Path, image_size: int) -> None:
    """Random samples, cropped as in training, resized to the model's input and then enlarged to the cell."""
    config, read = inspection.config, PairReader.from_options(inspection.config)
    cells = []
    for numbers in inspection.numbers(_COLUMNS * _ROWS):
        for number, record in zip(numbers, inspection.source.read(numbers), strict=True):
            seed = derive_seed(config.seed, number)
            try:
                pixels, caption = read(record, seed)
            except DamagedSampleError as error:
                cells.append((Image.new("RGB", (1, 1), "red"), f"{record.key}: {error}"))
                continue
            left, top, width, height = crop_box(pixels.shape[1], pixels.shape[0], config.aug_cfg, random.Random(seed))
            crop = Image.fromarray(pixels[top : top + height, left : left + width])
            cells.append((crop.resize((image_size, image_size), Image.Resampling.BICUBIC), caption))

    across, down = _CELL + _MARGIN, _CELL + _CAPTION_HEIGHT + _MARGIN
    size = _COLUMNS * across + _MARGIN, max(1, math.ceil(len(cells) / _COLUMNS)) * down + _MARGIN
    sheet = Image.new("RGB", size, (225, 225, 225))
    pen, font = ImageDraw.Draw(sheet), _font()
    for place, (crop, caption) in enumerate(cells):
        left, top = place % _COLUMNS * across + _MARGIN, place // _COLUMNS * down + _MARGIN
        sheet.paste(crop.resize((_CELL, _CELL), Image.Resampling.NEAREST), (left, top))
        lines = textwrap.wrap(caption[:300], width=34, max_lines=3, placeholder="...")
        pen.multiline_text((left, top + _CELL + 2), "\n".join(lines), fill="black", font=font, spacing=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    with publish(path) as file:
        sheet.save(file, "JPEG" if path.suffix.lower() in (".jpg", ".jpeg") else "PNG")


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 12)
    except OSError:
        return ImageFont.load_default(12)  # Latin only
