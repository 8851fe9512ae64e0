"""A page of what was kept and dropped near a threshold, to choose that by eye."""

import base64
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray

from clipmill.curation.metadata import Metadata
from clipmill.embeddings.source import open_source
from clipmill.errors import ClipmillError, DamagedSampleError, first_line
from clipmill.images.decode import decode_image
from clipmill.images.encode import encode_image
from clipmill.options.data import ReadOptions
from clipmill.options.import_paths import DATASET
from clipmill.options.paths import absolute_sources
from clipmill.shards.subsets import from_hex, save_subset
from clipmill.sources.records import Alone, Record
from clipmill.sources.uids import uid_of
from clipmill.storage.files import publish_text
from clipmill.storage.urls import Place
from clipmill.terminal import log, printable

_CARDS = 24
_THUMBNAIL = 224


class Card(NamedTuple):
    value: float
    samples: list[tuple[Metadata, int]]  # each is a folder and a row


@dataclass(frozen=True)
class Review:
    title: str
    summary: str
    total: int
    kept_at: dict[float, int]  # estimates for other thresholds
    sections: dict[str, list[Card]]


class _Shown(NamedTuple):
    name: str
    caption: str
    jpeg: str | None  # in base64


def near_the_threshold(values: np.ndarray, threshold: float, reach: float) -> NDArray[np.int64]:
    """Places of values, from the nearest outwards. In a large pool the very nearest are alike, so they span `reach`."""
    distances = np.abs(values - threshold)
    within = max(int((distances <= reach).sum()), min(_CARDS, len(values)))
    return np.argsort(distances, kind="stable")[np.linspace(0, within - 1, min(_CARDS, within)).round().astype(int)]


def write_page(path: Place, review: Review, pool: Metadata, data: str | None) -> None:
    """`data` says where the pictures of `pool` are."""
    wanted: dict[Metadata, list[int]] = {}
    for metadata, row in (sample for cards in review.sections.values() for card in cards for sample in card.samples):
        wanted.setdefault(metadata, []).append(row)
    shown = {
        (metadata, row): each
        for metadata, rows in wanted.items()
        for row, each in zip(rows, _show(metadata, rows, data if metadata is pool else None), strict=True)
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("clipmill.curation"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    publish_text(path, templates.get_template("review.html").render(review=review, shown=shown))
    log.info(f"{path} shows the samples near the threshold.")


def _show(metadata: Metadata, rows: list[int], data: str | None) -> list[_Shown]:
    table = metadata.describe_rows(np.array(rows)).to_pydict()
    try:
        records = _records(metadata, table["uid"], table["record"], data)
    except (ClipmillError, OSError) as error:
        if data:
            raise
        log.warning(f"The page lacks the images of {metadata.folder}. {first_line(error)} See --data.")
        records = {}
    samples = zip(table["uid"], table["key"], table["url"], table["caption"], strict=True)
    return [
        _Shown(printable(key or url or uid)[:200], printable(caption or "")[:300], _thumbnail(records.get(uid.lower())))
        for uid, key, url, caption in samples
    ]


def _records(metadata: Metadata, uids: list[str], numbers: list[int], data: str | None) -> dict[str, Record]:
    if store := metadata.store:
        if not data and re.search(f"(^|::)({DATASET}|pipe:)", str(store.info.data.options["train_data"])):
            raise ClipmillError("Reading them would run code that the store names.")
        source = store.open_source(data and absolute_sources(data))
        return dict(zip(map(str.lower, uids), source.read(numbers), strict=True))
    if not data:
        raise ClipmillError("The metadata does not say where its shards are.")
    with tempfile.TemporaryDirectory() as scratch:
        save_subset(subset := Path(scratch, "page.npy"), np.unique(from_hex(uids, str(metadata.folder))))
        options = ReadOptions.model_validate({"train_data": absolute_sources(data), "subset": subset})
        source, _ = open_source(options, Alone())
        return {uid_of(record): record for record in source.read(range(len(source)))}


def _thumbnail(record: Record | None) -> str | None:
    if record:
        with suppress(DamagedSampleError):
            pixels = decode_image(record.image, ReadOptions().max_image_pixels, _THUMBNAIL)
            return base64.b64encode(encode_image(pixels, "jpg", 85, _THUMBNAIL)).decode()
    return None
