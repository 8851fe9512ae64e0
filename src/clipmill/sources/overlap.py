"""Finding validation pictures in the training data, at a cost that is bounded however large that is."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from clipmill.sources.caption_join import JoinedSource
from clipmill.sources.file_list import FileList
from clipmill.sources.lanes import LaneSource
from clipmill.sources.records import Chain, Record, Source
from clipmill.sources.sample_keys import picture_id
from clipmill.sources.spot_check import spot_check, within_budget
from clipmill.sources.stream import Stream
from clipmill.sources.tars import TarSource

_FIRST = range(16)  # a copy of the data, or of its beginning, shows here even where random samples would never meet


class Overlap(NamedTuple):
    checked: int  # validation samples
    shared: list[str]  # the keys of those that were found in the training data; there may be more


def find_overlap(training: Source, validation: Source) -> Overlap:
    samples = {
        (record.origin, record.key): (picture_id(record), len(record.image)) for record in _first_and_random(validation)
    }
    sizes, origins = {size for _, size in samples.values()}, {origin for origin, _ in samples}
    shards: set[str] = set()
    pictures: set[int] = set()
    for joined in training.parts if isinstance(training, Chain) else [training]:
        part = joined.whole if isinstance(joined, JoinedSource) else joined
        if isinstance(part, TarSource | Stream | LaneSource):
            shards |= origins.intersection(part.pool.shards if isinstance(part, TarSource) else part.shards)
        pictures.update(map(picture_id, _likeliest(part, sizes)))
    shared = [key for (origin, key), (picture, _) in samples.items() if origin in shards or picture in pictures]
    return Overlap(len(samples), shared)


def _likeliest(part: Source, sizes: set[int]) -> Iterable[Record]:
    if isinstance(part, FileList):  # it knows the size of every picture
        return spot_check(part, [number for number, size in enumerate(part.image_sizes()) if size in sizes])
    if isinstance(part, Stream | LaneSource):
        return within_budget(part.records_in(part.shards[0]))
    return _first_and_random(part)


def _first_and_random(source: Source) -> Iterator[Record]:
    yield from spot_check(source, _FIRST[: len(source)])
    yield from spot_check(source)
