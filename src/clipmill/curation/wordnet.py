"""Whether a caption names one of a list of WordNet's concepts, as DataComp's text-based filter asks."""

import re

from clipmill.errors import InputError
from clipmill.storage.urls import Place, place_of
from clipmill.text_files import open_text

# WordNet's rules for regular plurals, and NLTK's for "ves", in the order in which NLTK tries them.
_PLURALS = (
    *(("s", ""), ("ses", "s"), ("ves", "f"), ("xes", "x"), ("zes", "z")),
    *(("ches", "ch"), ("shes", "sh"), ("men", "man"), ("ies", "y")),
)
_ID = re.compile(r"\bn(\d{8})\b", re.IGNORECASE)


class NounMatcher:
    """Passes a text if the commonest sense of one of its words, as a noun, is among the synsets."""

    def __init__(self, wordnet: str, synsets: str | None) -> None:
        index, exceptions = place_of(wordnet) / "index.noun", place_of(wordnet) / "noun.exc"
        if not (index.is_file() and exceptions.is_file()):
            raise InputError(
                f"text_based needs WordNet 3.0, and {wordnet} lacks {index.name} or {exceptions.name}. "
                "Run `apt-get install wordnet-base`, or give their folder with --wordnet."
            )
        # A line of the index ends with the word's synsets, the commonest first. Its third field is their number.
        senses = {line[0]: line[-int(line[2])] for line in _fields(index) if line[1:2] == ["n"]}
        if senses.get("dog") != "02084071":
            raise InputError(f"{index} is not of WordNet 3.0, whose ids ImageNet uses. Give that version as --wordnet.")
        wanted = _read_ids(synsets)
        self._is_wanted = {word: sense in wanted for word, sense in senses.items()}
        self._irregular = {line[0]: line[1:] for line in _fields(exceptions)}

    def __call__(self, text: str) -> bool:
        return any(map(self._names_one, text.lower().split()))

    def _names_one(self, word: str) -> bool:
        if word in self._is_wanted:
            return self._is_wanted[word]
        regular = (word.removesuffix(plural) + singular for plural, singular in _PLURALS if word.endswith(plural))
        known = (form for form in self._irregular.get(word, regular) if form in self._is_wanted)
        return self._is_wanted.get(next(known, ""), False)


def _fields(path: Place) -> list[list[str]]:
    return [line.split() for line in open_text(path, flag=None) if line.strip()]


def _read_ids(path: str | None) -> set[str]:
    if path is None:
        from timm.data import ImageNetInfo  # slow to import

        return set(_ID.findall(" ".join(ImageNetInfo("imagenet-21k-goog").label_names())))
    if not place_of(path).is_file():
        raise InputError(f"--synsets {path} is not a file.")
    if not (ids := set(_ID.findall("".join(open_text(place_of(path), flag=None))))):
        raise InputError(f"--synsets {path} has no WordNet ids. List one a line, such as n02084071 for a dog.")
    return ids
