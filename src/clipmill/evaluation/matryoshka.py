"""Scoring a task on the leading dimensions of the embeddings too, while each image and text is encoded only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor

from clipmill.evaluation.encoder import Encoder, Note
from clipmill.evaluation.metrics import Scores
from clipmill.losses.matryoshka import truncated
from clipmill.options.matryoshka import matryoshka_dims_of, require_within
from clipmill.scores import at_width
from clipmill.sources.records import Record, Source
from clipmill.terminal import log


def scores_at_each_width(score: Callable[[Encoder], Scores], encoder: Encoder) -> Scores:
    """The widths are those of the options, or else those that the model was trained with."""
    dims = matryoshka_dims_of(encoder.options) or encoder.trained_with.get("matryoshka_dims")
    if not dims or not encoder.built.is_dual_encoder:
        return score(encoder)
    require_within(dims, encoder.model.embed_dim)
    settings = {each.name: getattr(encoder, each.name) for each in fields(encoder)}
    remembering = _Truncating(**settings, inner=encoder, width=encoder.model.embed_dim)
    scores = dict(score(remembering))
    if not remembering.seen_images:
        log.info("note: --matryoshka-dims has no effect on this task, which does not compare whole images' embeddings.")
        return scores
    for width in dims:
        scores |= {at_width(name, width): value for name, value in score(replace(remembering, width=width)).items()}
    return scores


@dataclass(frozen=True, kw_only=True)
class _Truncating(Encoder):
    """Keeps what `inner` has encoded, off the device. Its copies at other widths share that."""

    inner: Encoder
    width: int
    seen_images: dict[str, tuple[Tensor, list[Note]]] = field(default_factory=dict)
    seen_texts: dict[tuple[str, ...], Tensor] = field(default_factory=dict)

    def images(
        self,
        name: str,
        source: Source,
        note: Callable[[Record], Note],
        reduce: Callable[[Tensor, list[Note]], Tensor] = lambda features, notes: features,
        count: int | None = None,
    ) -> tuple[Tensor, list[Note]]:
        if name not in self.seen_images:
            features, notes = self.inner.images(name, source, note, count=count)
            self.seen_images[name] = features.cpu(), notes
        features, notes = self.seen_images[name]
        batches = (slice(top, top + self.batch_size) for top in range(0, len(notes), self.batch_size))
        return torch.cat([reduce(self._truncated(features[rows]), notes[rows]) for rows in batches]), notes

    def _encode_text(self, texts: Sequence[str]) -> Tensor:
        if (key := tuple(texts)) not in self.seen_texts:
            self.seen_texts[key] = self.inner._encode_text(texts).cpu()
        return self._truncated(self.seen_texts[key])

    def _zeros(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.width, device=self.world.device)

    def _truncated(self, features: Tensor) -> Tensor:
        return truncated(features.to(self.world.device), self.width)
