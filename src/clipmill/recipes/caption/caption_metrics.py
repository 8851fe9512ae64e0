"""BLEU-4, CIDEr-D and exact matches, as the COCO caption benchmark computes them from tokenized text."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from clipmill.recipes.caption.words import scored_words

_LONGEST_GRAM = 4
_LENGTH_SIGMA = 6.0

Words = list[str]
Grams = Counter[tuple[str, ...]]


def caption_scores(written: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each written caption against all the references of its picture."""
    ours = list(map(scored_words, written))
    theirs = [list(map(scored_words, captions)) for captions in references]
    exact = sum(words in own for words, own in zip(ours, theirs, strict=True)) / len(ours)
    return {"cider": cider(ours, theirs), "bleu4": bleu4(ours, theirs), "exact_match": exact}


def bleu4(written: Sequence[Words], references: Sequence[Sequence[Words]]) -> float:
    """Of the whole corpus, unsmoothed, as a fraction."""
    from sacrebleu.metrics import BLEU

    # One picture at a time, since a corpus is padded to the picture with the most references.
    metric = BLEU(tokenize="none", smooth_method="none", force=True)
    right, total, length, reference_length = [0] * _LONGEST_GRAM, [0] * _LONGEST_GRAM, 0, 0
    for words, own in zip(written, references, strict=True):
        one = metric.corpus_score([" ".join(words)], [[" ".join(reference)] for reference in own])
        right, total = (
            [a + b for a, b in zip(*pair, strict=True)] for pair in ((right, one.counts), (total, one.totals))
        )
        length, reference_length = length + one.sys_len, reference_length + one.ref_len
    return min(1.0, BLEU.compute_bleu(right, total, length, reference_length).score / 100)


def cider(written: Sequence[Words], references: Sequence[Sequence[Words]]) -> float:
    """From 0 to 10. An n-gram weighs more the fewer of these pictures have it in their references."""
    pictures_with: Grams = Counter()
    for own in references:
        pictures_with.update({gram for words in own for grams in _grams(words) for gram in grams})

    def vectors(words: Words) -> list[dict[tuple[str, ...], float]]:
        return [
            {gram: count * math.log(len(references) / max(1, pictures_with[gram])) for gram, count in grams.items()}
            for grams in _grams(words)
        ]

    total = 0.0
    for words, own in zip(written, references, strict=True):
        our_vectors = vectors(words)
        for reference in own:
            closeness = math.exp(-((len(words) - len(reference)) ** 2) / (2 * _LENGTH_SIGMA**2))
            pairs = zip(our_vectors, vectors(reference), strict=True)
            total += closeness * sum(itertools.starmap(_clipped_cosine, pairs)) / len(own)
    return 10 * total / (_LONGEST_GRAM * len(written))


def _grams(words: Words) -> list[Grams]:
    """For each length."""
    return [Counter(zip(*(words[n:] for n in range(length + 1)), strict=False)) for length in range(_LONGEST_GRAM)]


def _clipped_cosine(ours: dict[tuple[str, ...], float], theirs: dict[tuple[str, ...], float]) -> float:
    """Repeating an n-gram more often than the reference does earns nothing."""
    product = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
    return product and product / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))
