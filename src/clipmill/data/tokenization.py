"""Tokenizing a batch of captions, with the tokenizer's own result but without its needless work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import open_clip.tokenizer
import torch
from torch import Tensor

from clipmill.data.augment import global_seed

LibraryTokenizer = Any  # a `TextTokenizer`, perhaps with the internals of open_clip's own
# No vocabulary has longer tokens, and BPE takes quadratic time on a long word.
_MAX_CHARACTERS_PER_TOKEN = 32
_MAX_REMEMBERED_WORDS = 500_000
_clean = open_clip.tokenizer.get_clean_fn("lower")


def tokenize(tokenizer: LibraryTokenizer, captions: Sequence[str], seeds: Sequence[int]) -> Tensor:
    limit = tokenizer.context_length * _MAX_CHARACTERS_PER_TOKEN
    texts = [text if len(text) <= limit else " ".join(text.split())[:limit] for text in captions]
    # open_clip's own tokenizer remembers every word that it has met, without bound.
    if len(getattr(tokenizer, "cache", ())) > _MAX_REMEMBERED_WORDS:
        tokenizer.cache = {word: word for word in map(tokenizer.decoder.get, tokenizer.all_special_ids)}
    if getattr(tokenizer, "reduction_fn", None) is None:
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        with _cleaning_quickly(tokenizer):
            return tokenizer(list(places))[[places[text] for text in texts]]
    rows = []
    for text, seed in zip(texts, seeds, strict=True):  # this kind drops tokens at random
        with global_seed(seed):
            rows.append(tokenizer([text]))
    return torch.cat(rows)


@contextmanager
def _cleaning_quickly(tokenizer: LibraryTokenizer) -> Iterator[None]:
    if getattr(tokenizer, "clean_fn", None) is not _clean:
        yield
        return
    tokenizer.clean_fn = _clean_quickly
    try:
        yield
    finally:
        tokenizer.clean_fn = _clean


def _clean_quickly(text: str) -> str:
    """ftfy takes half of the tokenizer's time, and has nothing to mend in printable ASCII without entities."""
    is_plain = text.isascii() and text.isprintable() and "&" not in text
    return " ".join(text.split()).lower() if is_plain else _clean(text)
