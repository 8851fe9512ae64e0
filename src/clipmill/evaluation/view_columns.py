"""`embed --views K`: beside a store's columns, the embeddings of each sample's training views."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow
import torch
from torch import Tensor

from clipmill.contracts import Batch, Json
from clipmill.data.augment import Augment
from clipmill.data.sweep import Columns
from clipmill.data.tokenization import tokenize
from clipmill.data.views import view_seed
from clipmill.embeddings.views import StoredViews, View
from clipmill.engine.precision import autocast
from clipmill.errors import DamagedSampleError
from clipmill.evaluation.embedding_columns import EmbeddingColumns, Pair, finite
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Record
from clipmill.storage.files import publish
from clipmill.towers.tower import Side

_VIEWS = "views/"  # before the names of a batch's entries that are not those of the plain columns


class _Shown(NamedTuple):
    image: Tensor
    caption: str
    seed: int
    digest: int


Sample = tuple[Pair, list[_Shown]]


@dataclass
class ViewColumns(Columns[Sample]):
    """No forward pass is larger than the batch of samples, and captions that views share are encoded once."""

    plain: EmbeddingColumns
    views: StoredViews
    augment: Augment
    reader: PairReader
    _file: BinaryIO | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.fields = self.plain.fields

    @contextmanager
    def writing(self, part: int) -> Iterator[None]:
        with publish(self.views.path_of(part)) as self._file:
            yield

    def read(self, record: Record) -> tuple[Sample, Json]:
        (pair, row), pixels, shown = self.plain.read(record), self.reader.pixels_of(record), []
        first = View.of(record, 0, "")
        for number in range(self.views.count):
            seed, caption = view_seed(record, number), ""
            with suppress(DamagedSampleError):  # training passes over such a view, and never asks for its row
                caption = self.reader.captions.choose(record, seed)
            digest = first._replace(number=number, caption=caption).digest
            shown.append(_Shown(self.augment(pixels, seed), caption, seed, digest))
        return (pair, shown), row

    def collate(self, samples: Sequence[Sample]) -> Batch:
        images, captions, seeds, digests = zip(*(each for _, shown in samples for each in shown), strict=True)
        tokens, order = tokenize(self.plain.tokenizer, captions, seeds).unique(dim=0, return_inverse=True)
        size, towers = len(samples), self.plain.towers
        passes = {
            "image": [towers.image.collate(images[first : first + size]) for first in range(0, len(images), size)],
            "text": [towers.text.collate(each) for each in tokens.split(size)],
        }
        batch = self.plain.collate([pair for pair, _ in samples])
        for side, parts in passes.items():
            for number, part in enumerate(parts):
                batch |= {f"{_VIEWS}{side}/{number}/{name}": tensor for name, tensor in part.items()}
        as_signed = np.array(digests, np.uint64).view(np.int64)
        return batch | {f"{_VIEWS}order": order, f"{_VIEWS}digests": torch.from_numpy(as_signed)}

    def compute(self, batch: Batch, rows: Sequence[Json]) -> dict[str, pyarrow.Array]:
        images, texts = self._encode("image", batch), self._encode("text", batch)[batch[f"{_VIEWS}order"]]
        digests = batch[f"{_VIEWS}digests"].cpu().numpy().view(np.uint64).tolist()
        assert self._file, "the sweep is writing a part"
        self._file.write(self.views.encode(digests, finite(torch.stack([images, texts], dim=1))))
        return self.plain.compute({name: each for name, each in batch.items() if not name.startswith(_VIEWS)}, rows)

    def _encode(self, side: Side, batch: Batch) -> Tensor:
        passes: dict[str, Batch] = {}
        for name, tensor in batch.items():
            if name.startswith(prefix := f"{_VIEWS}{side}/"):
                number, _, own_name = name.removeprefix(prefix).partition("/")
                passes.setdefault(number, {})[own_name] = tensor
        with autocast(batch[f"{_VIEWS}order"].device, self.plain.compute_dtype):
            return torch.cat([self.plain.towers.features_of(side, each) for each in passes.values()])
