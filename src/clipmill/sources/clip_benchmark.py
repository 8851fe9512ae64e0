"""CLIP_benchmark's layout, which DataComp's suite shares: a few text files beside `test/0.tar` and so on."""

import re
from collections.abc import Sequence

from clipmill.errors import InputError
from clipmill.shards.patterns import find_shards
from clipmill.storage.urls import Place
from clipmill.text_files import decode_text

_TYPES = ("classification", "multilabel", "retrieval")


def stated_type(root: Place) -> str | None:
    lines = read_lines(root / "dataset_type.txt")
    if lines and lines[0].lower() not in _TYPES:
        raise InputError(f"{root / 'dataset_type.txt'} says {lines[0][:40]!r}. clipmill scores {', '.join(_TYPES)}.")
    return lines[0].lower() if lines else None


def shards_to_score(root: Place) -> Sequence[str]:
    """Those of the test split, if there is one."""
    folder = root / "test" if (root / "test").is_dir() else root
    stated = read_lines(folder / "nshards.txt")
    if not stated:
        return find_shards(str(folder))
    if not stated[0].isdecimal() or not 0 < int(stated[0]) <= 1_000_000:
        raise InputError(f"{folder / 'nshards.txt'} must hold the number of shards, not {stated[0][:40]!r}.")
    return [str(folder / f"{number}.tar") for number in range(int(stated[0]))]


def read_class_names(path: Place) -> list[str]:
    names = read_lines(path)
    if not names or "" in names:
        where = f"line {names.index('') + 1} is empty" if names else "it is empty"
        raise InputError(f"{path}: {where}. It needs one name a line, in label order.")
    return names


def read_lines(path: Place) -> list[str]:
    """Nothing for a missing file."""
    try:
        text = decode_text(path.read_bytes()).strip()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Save it as UTF-8 text.") from None
    # `splitlines` would also break at characters that a name may hold, and shift every later label.
    lines = re.split(r"\r\n?|\n", text) if text else []
    return [line.removeprefix("\ufeff").replace("\xa0", " ").strip() for line in lines]
