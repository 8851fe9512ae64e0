"""WinoGAViL's puzzles: a cue, some candidate images, and which of those go with the cue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from clipmill.errors import DamagedSampleError, InputError
from clipmill.sources.arrow_tables import arrow_rows
from clipmill.sources.file_list import FileList
from clipmill.sources.locator import Locator
from clipmill.sources.tables import image_in
from clipmill.storage.urls import Place


class Puzzle(NamedTuple):
    cue: str
    candidates: list[int]  # numbers of images
    is_associated: list[bool]


@dataclass(frozen=True)
class Puzzles:
    pictures: FileList  # each once, though many puzzles show it
    puzzles: list[Puzzle]


def open_puzzles(tables: Sequence[Place], picture_root: str) -> Puzzles:
    pictures, locate = FileList(str(tables[0].parent), needs_labels=False), Locator([picture_root])
    numbers: dict[str, int] = {}

    def number_of(cell: dict[str, Any], where: str) -> int:
        identity = xxhash.xxh3_128_hexdigest(cell["bytes"]) if cell["bytes"] else cell["path"]
        if identity not in numbers:
            numbers[identity] = len(pictures)
            name, blob = image_in(cell, pictures, locate)
            pictures.add(where, name, blob, [name], None, {})
            if pictures.problems:
                raise DamagedSampleError(pictures.problems[0].reason)
        return numbers[identity]

    puzzles = []
    for where, row in (each for table in tables for each in arrow_rows(table)):
        try:
            shown = zip(row["candidates"], row["candidate_images"], strict=True)
            answers = [(number_of(cell, where), name in row["associations"]) for name, cell in shown]
            puzzles.append(Puzzle(row["cue"].strip(), [n for n, _ in answers], [right for _, right in answers]))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InputError(
                f"{where} needs a cue, associations, and as many candidates as candidate_images."
            ) from None
        except DamagedSampleError as error:
            raise InputError(f"{where}: {error}.") from None
        if not any(puzzles[-1].is_associated):
            raise InputError(f"{where}: none of its associations is a candidate.")
    pictures.finish()
    pictures.check(0)
    return Puzzles(pictures, puzzles)
