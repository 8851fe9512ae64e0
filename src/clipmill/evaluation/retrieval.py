"""Retrieval in both directions and the contrastive loss, in memory that is linear in the number of pairs."""

from dataclasses import dataclass, replace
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
from clipmill.options.evaluation import TaskOptions
from clipmill.options.groups import group_key_of
from clipmill.sources.captioned_images import CaptionedImages, open_captioned
from clipmill.sources.records import Record, Team
from clipmill.sources.sample_keys import SampleKey
from clipmill.sources.spot_check import spot_check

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
    # And the number of its group. A text is right for the images of every group that has it.
    # Without groups, a caption is right for its own image alone, as in the published benchmarks.
    group_of: Tensor | None = None


@dataclass(frozen=True)
class RetrievalTask(CaptionedTask):
    key: SampleKey | None = None

    @classmethod
    def open(cls, paths: str, config: TaskOptions, team: Team) -> Self:
        return cls.on(open_captioned(paths, config, team), config, team)

    @classmethod
    def on(cls, data: CaptionedImages, config: TaskOptions, team: Team) -> Self:
        if not (name := group_key_of(config)):
            return cls(data)
        key = replace(SampleKey.named(name, "group_key", config), captions=data.captions)
        team.on_main(lambda: key.require_in(spot_check(data.source), data.name))
        return cls(data, key)

    def as_benchmark(self) -> Self:
        return replace(self, data=replace(self.data, is_benchmark=True))

    @property
    def right_answers(self) -> str | None:
        if self.key and self.key.name not in ("image", "caption"):
            return f"the same image, caption or {self.key.name}"
        return "the same image or caption" if self.key or not self.data.is_benchmark else None

    @property
    def main_metric(self) -> str:
        return "mean_recall@1"

    def describe(self) -> str:
        hits = f", where {self.right_answers} is a hit" if self.right_answers else ""
        return f"retrieval on {self._extent}{hits}"

    def _score(self, encoder: Encoder) -> Scores:
        embeddings, model, siglip = self._encode(encoder), encoder.model, encoder.trained_with.get("siglip")
        bias = None if siglip is False else model.logit_bias
        as_trained = embeddings if self.key else embeddings._replace(group_of=None)
        return recalls(embeddings, encoder.world) | {
            "loss": loss(as_trained, model.logit_scale.exp(), bias, encoder.world)
        }

    def _encode(self, encoder: Encoder) -> Embeddings:
        """Records with the same picture are one image, with the captions of them all."""
        device = encoder.world.device
        features, notes = encoder.images(self.name, self.data.source, self._note, count=self.data.count)
        pictures, image_of = without_repeats([picture for picture, _, _ in notes], device)
        if len(pictures) < len(notes):
            features = features[_firsts(image_of, len(pictures))]
        texts, text_of = without_repeats([caption for _, captions, _ in notes for caption in captions], device)
        counts = torch.tensor([len(captions) for _, captions, _ in notes], device=device)
        _, groups = without_repeats([group for _, _, group in notes], device)
        group_of = groups.repeat_interleave(counts) if self.right_answers else None
        return Embeddings(features, encoder.texts(texts), image_of.repeat_interleave(counts), text_of, group_of)

    def _note(self, record: Record) -> Note:
        picture = xxhash.xxh3_128_hexdigest(record.image)
        return picture, self.data.captions.all_of(record), str(self.key.group_of(record)) if self.key else picture


def recalls(embeddings: Embeddings, world: World) -> Scores:
    images, texts, image_of, text_of, group_of = embeddings
    numbers, cutoffs = torch.arange(len(images), device=world.device), torch.tensor(CUTOFFS, device=world.device)
    found = torch.zeros(2, len(CUTOFFS), dtype=torch.float64, device=world.device)
    for rows in own_blocks(len(text_of), SCORES_IN_A_BLOCK // len(images if group_of is None else text_of), world):
        block = slice(rows.start, rows.stop)
        if group_of is None:
            matches = image_of[block, None] == numbers
        else:
            matches = _linked(text_of[block, None] == text_of, group_of, image_of)[:, : len(images)]
        places = place_of_first_match(texts[text_of[block]] @ images.T, matches)
        found[0] += (places[:, None] < cutoffs).sum(0)
    for rows in own_blocks(len(images), SCORES_IN_A_BLOCK // len(text_of), world):
        block = slice(rows.start, rows.stop)
        scores = (images[block] @ texts.T).index_select(1, text_of)
        matches = numbers[block, None] == image_of
        if group_of is not None:
            matches = _linked(matches, group_of, text_of).index_select(1, text_of)
        found[1] += (place_of_first_match(scores, matches)[:, None] < cutoffs).sum(0)
    by_caption, by_image = world.sum(found)
    shares = torch.cat([by_caption / len(text_of), by_image / len(images)]).tolist()
    return {"mean_recall@1": (shares[0] + shares[len(CUTOFFS)]) / 2, **dict(zip(RECALLS, shares, strict=True))}


def _linked(own: Tensor, group_of: Tensor, target_of: Tensor) -> Tensor:
    """`own` marks some captions in each row. This marks the targets of all captions in their groups."""

    def mark(captions: Tensor, numbers: Tensor) -> Tensor:
        rows, columns = captions.nonzero(as_tuple=True)
        marks = torch.zeros_like(captions)  # no number is as high as the count of captions
        marks[rows, numbers[columns]] = True
        return marks

    return mark(mark(own, group_of).index_select(1, group_of), target_of)


def loss(embeddings: Embeddings, scale: Tensor, bias: Tensor | None, world: World) -> float:
    """Of all images as one batch, each with its first caption: SigLIP's if there is a bias, otherwise CLIP's."""
    images, texts, image_of, text_of, group_of = embeddings
    captions = _firsts(image_of, len(images))
    firsts, groups = text_of[captions], None if group_of is None else group_of[captions]
    if not torch.equal(firsts, torch.arange(len(texts), device=world.device)):
        texts = texts[firsts]
    scale, total = scale.sum(), torch.zeros(1, dtype=torch.float64, device=world.device)
    for rows in own_blocks(len(images), _LOSS_ROWS, world):
        if bias is None:
            total += clip_loss(images, texts, scale, rows, groups=groups)
        else:
            total += siglip_loss(images, texts, scale, bias.sum(), rows, groups=groups)
    return float(world.sum(total))


def _firsts(numbers: Tensor, count: int) -> Tensor:
    """Where each number below `count` first occurs."""
    places = torch.arange(len(numbers), device=numbers.device)
    return numbers.new_full((count,), len(numbers)).scatter_reduce(0, numbers, places, "amin")


def own_blocks(count: int, height: int, world: World) -> list[range]:
    """The blocks are the same on any number of ranks, and so is their rounding."""
    height = max(1, height)
    return [range(count)[top : top + height] for top in range(world.rank * height, count, world.size * height)]
