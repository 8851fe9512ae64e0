"""Pictures with texts under them, which a recipe makes at the end of a run. They are kept in `gallery.json`."""

import base64
import json
from dataclasses import asdict, dataclass

from clipmill.errors import first_line
from clipmill.storage.files import publish_text
from clipmill.storage.urls import Place
from clipmill.terminal import log

GALLERY = "gallery.json"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Line:
    text: str
    score: float | None = None
    is_right: bool = False
    colour: int | None = None  # 0xRRGGBB, if the line explains a colour in the picture


@dataclass(frozen=True)
class Card:
    jpeg: bytes
    lines: list[Line]
    note: str = ""


@dataclass(frozen=True)
class Gallery:
    title: str
    explanation: str
    cards: list[Card]
    is_wide: bool = False  # its pictures are strips, not squares


def write_gallery(folder: Place, gallery: Gallery, step: int) -> None:
    contents = {"clipmill_gallery": FORMAT_VERSION, "step": step, **asdict(gallery)}
    publish_text(folder / GALLERY, json.dumps(contents, default=lambda jpeg: base64.b64encode(jpeg).decode()))


def read_gallery(folder: Place, last_step: int) -> Gallery | None:
    """None too if the run has since gone back, or on."""
    path = folder / GALLERY
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["clipmill_gallery"] > FORMAT_VERSION:
            raise ValueError("it is from a newer clipmill")
        cards = []
        for card in stored["cards"]:
            lines = [Line(**line) for line in card["lines"]]
            if not all(isinstance(line.colour, int | None) for line in lines):
                raise ValueError("a colour is not a number")
            cards.append(Card(base64.b64decode(card["jpeg"]), lines, card["note"]))
        gallery = Gallery(stored["title"], stored["explanation"], cards, bool(stored.get("is_wide")))
        return gallery if stored["step"] == last_step else None
    except (ValueError, KeyError, TypeError) as error:
        log.warning(f"The report leaves {path} out: {first_line(error)}.")
        return None
