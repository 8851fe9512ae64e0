"""Pictures with the captions that the model writes for them."""

import itertools
from typing import cast

import torch
from PIL import Image

from clipmill.recipes.caption.assembly import BuiltCaptioner
from clipmill.recipes.caption.caption_task import CaptionTask
from clipmill.recipes.caption.captioner import Captioner
from clipmill.recipes.caption.options import CaptionOptions
from clipmill.recipes.caption.words import scored_words
from clipmill.recipes.recipe import Trained
from clipmill.recipes.shared.examples import PICTURES, card_of, first_task, pairs_to_show, shortened
from clipmill.report.gallery import Gallery, Line


def written_captions(trained: Trained[CaptionOptions]) -> Gallery:
    task = first_task(trained, CaptionTask)
    pairs = pairs_to_show(trained, task.data if task else None)
    shown = list(itertools.islice(pairs.pictures, PICTURES))
    model, built = cast(Captioner, trained.model), cast(BuiltCaptioner, trained.built)
    images = torch.stack([built.transform(Image.fromarray(picture.pixels)) for picture in shown])
    search = model.search(trained.config)
    rows = [
        row for part in images.split(trained.batch_size) for row in search(model.encode_image(part.to(trained.device)))
    ]
    cards = []
    for picture, caption in zip(shown, map(built.tokenizer.decode, rows), strict=True):
        is_right = scored_words(caption) in map(scored_words, picture.captions)
        note = "" if is_right else f"Reference: {shortened(picture.captions[0])}"
        cards.append(card_of(picture, [Line(shortened(caption), is_right=is_right)], note))
    explanation = (
        f"{pairs.origin}, each with the model's caption. It is in bold green if it is one of the image's "
        "reference captions."
    )
    return Gallery("Generated captions", explanation, cards)
