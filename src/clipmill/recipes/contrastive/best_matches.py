"""The report's pictures with their best-matching captions."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from PIL import Image

from clipmill.evaluation.retrieval import RetrievalTask
from clipmill.evaluation.zeroshot import ZeroShotTask
from clipmill.images.decode import decode_image
from clipmill.models.naflex import stacked_inputs
from clipmill.recipes.recipe import Trained
from clipmill.recipes.shared.examples import (
    PICTURES,
    Picture,
    card_of,
    draw_records,
    first_task,
    pairs_to_show,
    readable,
    shortened,
)
from clipmill.report.gallery import Card, Gallery, Line
from clipmill.sources.labelled_images import LabelledImages
from clipmill.sources.records import Record

_SHOWN = 3


def best_matches(trained: Trained) -> Gallery:
    """From validation pairs, or else zero-shot classes, or else the training data."""
    retrieval, zero_shot = first_task(trained, RetrievalTask), first_task(trained, ZeroShotTask)
    if zero_shot and not retrieval:
        return _of_classes(trained, zero_shot.data)
    return _gallery(trained, *pairs_to_show(trained, retrieval.data if retrieval else None))


def _of_classes(trained: Trained, data: LabelledImages) -> Gallery:
    prompts = [data.templates[0].replace("{c}", name) for name in data.class_names]

    def read(record: Record) -> Picture:
        labels = data.labels_of(record) if data.is_multilabel else [data.label_of(record)]
        return Picture(decode_image(record.image, trained.config.max_image_pixels), [prompts[n] for n in labels])

    pictures = readable(draw_records(data.source, len(data.source)), read)
    return _gallery(trained, pictures, prompts, f"Images from the dataset {data.name}")


def _gallery(trained: Trained, pictures: Iterator[Picture], competing: Iterable[str], origin: str) -> Gallery:
    shown, captions = list(itertools.islice(pictures, PICTURES)), list(dict.fromkeys(competing))
    built, model, device, size = trained.built, trained.model, trained.device, trained.batch_size
    opened = [Image.fromarray(picture.pixels) for picture in shown]
    inputs = (stacked_inputs(built.transform, opened[n : n + size], device) for n in range(0, len(opened), size))
    images = torch.cat([model.encode_image(part, normalize=True) for part in inputs])
    tokens = built.tokenizer(captions).split(size)
    texts = torch.cat([model.encode_text(part.to(device), normalize=True) for part in tokens])
    cards = [_card(picture, captions, row) for picture, row in zip(shown, (images @ texts.T).tolist(), strict=True)]
    explanation = (
        f"{origin}, each with the nearest of {len(captions):,} captions and their cosine similarities. An "
        "image's correct captions are in bold green."
    )
    return Gallery("Best-matching captions", explanation, cards)


def _card(picture: Picture, captions: Sequence[str], scores: list[float]) -> Card:
    ranked = sorted(zip(captions, scores, strict=True), key=lambda pair: -pair[1])
    lines = [Line(shortened(caption), round(score, 4), caption in picture.captions) for caption, score in ranked]
    place = next((place for place, line in enumerate(lines) if line.is_right), 0)
    note = f"The correct caption is number {place + 1:,}: {lines[place].text}" if place >= _SHOWN else ""
    return card_of(picture, lines[:_SHOWN], note)
