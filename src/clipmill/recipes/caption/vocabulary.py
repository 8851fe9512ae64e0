"""The usual tokenizer: the words of the training captions."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import PositiveInt

from clipmill.errors import InputError
from clipmill.recipes.caption.words import JOIN, SPACE, join_words, split_words

VOCABULARY = "vocabulary.json"
FORMAT_VERSION = 1
_SPECIAL = ("<start>", "<end>", "<unknown>")
_SPACING = (SPACE, JOIN)  # these are in a vocabulary only if its captions need them


class WordVocabulary:
    start, end, unknown = range(3)
    unwritten = (unknown,)

    def __init__(self, min_frequency: PositiveInt = 2, max_words: PositiveInt = 50_000, lowercase: bool = True) -> None:
        self._min_frequency = min_frequency
        self._max_words = max_words
        self._lowercase = lowercase
        self._take(_SPECIAL)

    @property
    def size(self) -> int:
        return len(self._words)

    def fit(self, captions: Iterable[str]) -> None:
        """Add the frequent words, the most frequent first. Those that are known already keep their numbers."""
        counts = Counter(word for caption in captions for word in self._split(caption) if word not in self._numbers)
        frequent = [word for word, count in counts.items() if count >= self._min_frequency]
        room = max(0, self._max_words + len(_SPECIAL) - self.size)
        self._take([*self._words, *sorted(frequent, key=lambda word: (-counts[word], word))[:room]])
        if self.size == len(_SPECIAL):
            raise InputError(
                f"No word of the training captions occurs {self._min_frequency} times. "
                "Pass --tokenizer-args min_frequency=1."
            )

    def encode(self, text: str) -> list[int]:
        words = (word for word in self._split(text) if word in self._numbers or word not in _SPACING)
        return [self._numbers.get(word, self.unknown) for word in words]

    def decode(self, tokens: Sequence[int]) -> str:
        return join_words(self._words[token] for token in tokens)

    def as_json(self) -> bytes:
        contents = {"clipmill_vocabulary": FORMAT_VERSION, "lowercase": self._lowercase, "words": self._words}
        return json.dumps(contents, ensure_ascii=False, indent=0).encode() + b"\n"

    def save(self, folder: Path) -> None:
        (folder / VOCABULARY).write_bytes(self.as_json())

    def load(self, folder: Path) -> None:
        stored = json.loads((folder / VOCABULARY).read_bytes())
        if stored["clipmill_vocabulary"] > FORMAT_VERSION:
            raise InputError("The vocabulary was written by a newer clipmill. Upgrade to read it.")
        self._lowercase = stored["lowercase"]
        self._take(stored["words"])

    def _take(self, words: Iterable[str]) -> None:
        self._words = list(words)
        self._numbers = {word: number for number, word in enumerate(self._words)}

    def _split(self, text: str) -> list[str]:
        return split_words(text.lower() if self._lowercase else text)
