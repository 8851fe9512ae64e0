"""Retrieval in both directions and the contrastive loss, in memory that is linear in the number of pairs."""

from typing import NamedTuple, Self

import torch
import xxhash
from torch import Tensor

from clipmill.distributed import World
from clipmill.evaluation.encoder import Encoder, Note, without_repeats
from clipmill.evaluation.metrics import Scores, place_of_first_match
from clipmill.evaluation.task import CaptionedTask
from clipmill.losses.clip import clip_loss
from clipmill.losses.siglip import siglip_loss
from clipmill.options.common import TaskOptions
from clipmill.sources.captioned_images import open_captioned
from clipmill.sources.records import Record, Team

CUTOFFS = (1, 5, 10)
RECALLS = tuple(f"{target}_retrieval_recall@{k}" for target in ("image", "text") for k in CUTOFFS)
SCORES_IN_A_BLOCK = 1 << 22
_LOSS_ROWS = 2048


class Embeddings(NamedTuple):
    """Equal captions share a row of `texts`, so that they tie exactly however they were batched."""

    images: Tensor
    texts: Tensor
    image_of: Tensor  # for each caption, its row of `images`
    text_of: Tensor  # and its row of `texts`


class RetrievalTask(CaptionedTask):
    @classmethod
    def open(cls, paths: str, config: TaskOptions, team: Team) -> Self:
        return cls(open_captioned(paths, config, team))

    @property
    def main_metric(self) -> str:
        return "mean_recall@1"

    def describe(self) -> str:
        return f"retrieval on {self._extent}"

    def _score(self, encoder: Encoder) -> Scores:
        embeddings, model, siglip = self._encode(encoder), encoder.model, encoder.trained_with.get("siglip")
        bias = None if siglip is False else model.logit_bias
        return recalls(embeddings, encoder.world) | {
            "loss": loss(embeddings, model.logit_scale.exp(), bias, encoder.world)
        }

    def _encode(self, encoder: Encoder) -> Embeddings:
        """Records with the same picture are one image, with the captions of them all."""
        device = encoder.world.device
        features, notes = encoder.images(self.name, self.data.source, self._note, count=self.data.count)
        pictures, image_of = without_repeats([picture for picture, _ in notes], device)
        if len(pictures) < len(notes):
            features = features[_firsts(image_of, len(pictures))]
        texts, text_of = without_repeats([caption for _, captions in notes for caption in captions], device)
        counts = torch.tensor([len(captions) for _, captions in notes], device=device)
        return Embeddings(features, encoder.texts(texts), image_of.repeat_interleave(counts), text_of)

    def _note(self, record: Record) -> Note:
        return xxhash.xxh3_128_hexdigest(record.image), self.data.captions.all_of(record)


def recalls(embeddings: Embeddings, world: World) -> Scores:
    images, texts, image_of, text_of = embeddings
    numbers, cutoffs = torch.arange(len(images), device=world.device), torch.tensor(CUTOFFS, device=world.device)
    found = torch.zeros(2, len(CUTOFFS), dtype=torch.float64, device=world.device)
    for rows in own_blocks(len(text_of), SCORES_IN_A_BLOCK // len(images), world):
        block = slice(rows.start, rows.stop)
        places = place_of_first_match(texts[text_of[block]] @ images.T, image_of[block, None] == numbers)
        found[0] += (places[:, None] < cutoffs).sum(0)
    for rows in own_blocks(len(images), SCORES_IN_A_BLOCK // len(text_of), world):
        block = slice(rows.start, rows.stop)
        scores = (images[block] @ texts.T).index_select(1, text_of)
        found[1] += (place_of_first_match(scores, numbers[block, None] == image_of)[:, None] < cutoffs).sum(0)
    by_caption, by_image = world.sum(found)
    shares = torch.cat([by_caption / len(text_of), by_image / len(images)]).tolist()
    return {"mean_recall@1": (shares[0] + shares[len(CUTOFFS)]) / 2, **dict(zip(RECALLS, shares, strict=True))}


def loss(embeddings: Embeddings, scale: Tensor, bias: Tensor | None, world: World) -> float:
    """Of all images as one batch, each with its first caption: SigLIP's if there is a bias, otherwise CLIP's."""
    images, texts, image_of, text_of = embeddings
    firsts = text_of[_firsts(image_of, len(images))]
    if not torch.equal(firsts, torch.arange(len(texts), device=world.device)):
        texts = texts[firsts]
    scale, total = scale.sum(), torch.zeros(1, dtype=torch.float64, device=world.device)
    for rows in own_blocks(len(images), _LOSS_ROWS, world):
        if bias is None:
            total += clip_loss(images, texts, scale, rows)
        else:
            total += siglip_loss(images, texts, scale, bias.sum(), rows)
    return float(world.sum(total))


def _firsts(numbers: Tensor, count: int) -> Tensor:
    """Where each number below `count` first occurs."""
    places = torch.arange(len(numbers), device=numbers.device)
    return numbers.new_full((count,), len(numbers)).scatter_reduce(0, numbers, places, "amin")


def own_blocks(count: int, height: int, world: World) -> list[range]:
    """The blocks are the same on any number of ranks, and so is their rounding."""
    height = max(1, height)
    return [range(count)[top : top + height] for top in range(world.rank * height, count, world.size * height)]
