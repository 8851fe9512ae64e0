"""The columns of a store of embeddings, computed by a model's towers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from clipmill.contracts import Batch, Json
from clipmill.data.sweep import Columns
from clipmill.data.tokenization import tokenize
from clipmill.embeddings.options import StoreDtype
from clipmill.embeddings.writer import as_lists
from clipmill.engine.precision import autocast
from clipmill.errors import ClipmillError, DamagedSampleError
from clipmill.images.decode import decode_image
from clipmill.models.built_model import BuiltModel
from clipmill.options.data import ReadOptions
from clipmill.sources.captions import Captions, UncaptionedError, json_fields, non_empty_texts
from clipmill.sources.records import Record
from clipmill.sources.sample_keys import picture_id
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.tower import TextTokenizer

Pair = tuple[Tensor, str | None]
_LONGEST_SIDE = 2**31 - 1


@dataclass
class EmbeddingColumns(Columns[Pair]):
    towers: Towers
    pixels: Callable[[Image.Image], Tensor]
    tokenizer: TextTokenizer
    captions: Captions
    max_pixels: int
    compute_dtype: torch.dtype
    store_dtype: StoreDtype

    @classmethod
    def of(
        cls, built: BuiltModel, towers: Towers, options: ReadOptions, dtype: torch.dtype, store_dtype: StoreDtype
    ) -> "EmbeddingColumns":
        captions = Captions.from_options(options)
        return cls(towers, built.pixels, built.tokenizer, captions, options.max_image_pixels, dtype, store_dtype)

    def __post_init__(self) -> None:
        vector = pyarrow.list_(pyarrow.from_numpy_dtype(np.dtype(self.store_dtype)))
        self.fields = [
            ("caption", pyarrow.string()),
            ("score", pyarrow.float32()),
            ("image_embedding", vector),
            ("text_embedding", vector),
            ("picture_id", pyarrow.int64()),
            ("original_width", pyarrow.int32()),
            ("original_height", pyarrow.int32()),
            ("source_path", pyarrow.string()),
        ]

    def read(self, record: Record) -> tuple[Pair, Json]:
        image, caption = (
            Image.fromarray(decode_image(record.image, self.max_pixels)),
            first_caption(self.captions, record),
        )
        row = {"caption": caption, "picture_id": picture_id(record), **_original_picture(record, image)}
        return (self.pixels(image), caption), row

    def collate(self, samples: Sequence[Pair]) -> Batch:
        batch = self.towers.image.collate([pixels for pixels, _ in samples])
        if captions := [caption for _, caption in samples if caption]:
            batch |= self.towers.text.collate(tokenize(self.tokenizer, captions, [0] * len(captions)))
        return batch

    def compute(self, batch: Batch, rows: Sequence[Json]) -> dict[str, pyarrow.Array]:
        has_caption = np.array([row["caption"] is not None for row in rows])
        with autocast(self.towers.model.logit_scale.device, self.compute_dtype):
            encoded = self.towers.features_of("image", batch)
            encoded_texts = self.towers.encode_text(batch) if has_caption.any() else encoded[:0]
        images, texts = finite(encoded), finite(encoded_texts)
        scores = np.zeros(len(rows), np.float32)
        scores[has_caption] = (images[has_caption] * texts).sum(axis=1)
        return {
            "score": pyarrow.array(scores, mask=~has_caption),
            "image_embedding": as_lists(images.astype(self.store_dtype), [True] * len(rows)),
            "text_embedding": as_lists(texts.astype(self.store_dtype), has_caption.tolist()),
        }


def finite(embeddings: Tensor) -> NDArray[np.float32]:
    if not np.isfinite(on_host := embeddings.cpu().numpy()).all():
        raise ClipmillError("The model's embeddings are not finite. Check its weights, or pass --precision fp32.")
    return on_host


def first_caption(captions: Captions, record: Record) -> str | None:
    with suppress(UncaptionedError):
        return captions.all_of(record)[0]
    return None


def _original_picture(record: Record, image: Image.Image) -> Json:
    """img2dataset resizes pictures, and notes how large they were. Tables, folders and `pack` note their paths."""
    fields: Json = {}
    with suppress(DamagedSampleError):
        fields = json_fields(record.members)
    size = {"original_width": image.width, "original_height": image.height}
    if all(isinstance(fields.get(name), int) and 0 < fields[name] <= _LONGEST_SIDE for name in size):
        size = {name: fields[name] for name in size}
    return size | {"source_path": next(iter(non_empty_texts(fields.get("source_path"))), None)}
