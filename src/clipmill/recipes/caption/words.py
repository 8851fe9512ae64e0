"""Splitting text of any script into words, and joining them again with the spaces where they were."""

import unicodedata
from collections.abc import Iterable

import regex

# These stand between two words whose spacing is not the usual one. No word looks like them.
SPACE, JOIN = "<space>", "<join>"

# Scripts that put no spaces between words. Their characters count as words.
_UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\u3001-\u303f\u30fb\u30fc\uff01-\uff9f]"  # the marks and the wide forms that go with them
)
_LETTERS = rf"(?:[[\p{{L}}\p{{N}}]--{_UNSPACED}][\p{{M}}\u200c\u200d]*)+"
_WORD = regex.compile(rf"{_LETTERS}(?:(?:[-'\u2019]|(?<=\d)[.,:](?=\d)){_LETTERS})*|(?!\s)\X", regex.VERSION1)
_NO_SPACE_BEFORE = regex.compile(rf"{_UNSPACED}|[\p{{Pe}}\p{{Pf}}\p{{Terminal_Punctuation}}%/\u2026]")
_NO_SPACE_AFTER = regex.compile(rf"{_UNSPACED}|[\p{{Ps}}\p{{Pi}}\p{{Sc}}#/\u00bf\u00a1]")
_PUNCTUATION = regex.compile(r"[\p{P}`]")


def split_words(text: str) -> list[str]:
    """Words and single marks, with `SPACE` or `JOIN` wherever `join_words` could not guess the spacing."""
    words: list[str] = []
    for piece in unicodedata.normalize("NFC", text).split():
        for place, word in enumerate(_WORD.findall(piece)):
            if words and _usually_apart(words[-1], word) != (place == 0):
                words.append(JOIN if place else SPACE)
            words.append(word)
    return words


def join_words(words: Iterable[str]) -> str:
    parts: list[str] = []
    spacing = None
    for word in words:
        if word in (SPACE, JOIN):
            spacing = word
            continue
        if parts and (spacing == SPACE if spacing else _usually_apart(parts[-1], word)):
            parts.append(" ")
        parts.append(word)
        spacing = None
    return "".join(parts)


def scored_words(text: str) -> list[str]:
    """As caption metrics see a text: in lower case, without punctuation."""
    return [word for word in split_words(text.lower()) if word not in (SPACE, JOIN) and not _PUNCTUATION.match(word)]


def _usually_apart(left: str, right: str) -> bool:
    return not (_NO_SPACE_AFTER.match(left) or _NO_SPACE_BEFORE.match(right))
