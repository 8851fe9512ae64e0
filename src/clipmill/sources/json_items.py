"""The lists of a JSON object, an item at a time, so that a file of gigabytes never has to fit in memory.

This is not ijson, which gives no line for an error and refuses what annotation tools write: NaN, Infinity, tabs inside
strings and trailing commas. The standard library parses each item.
"""

import json
import re
from collections.abc import Iterator

from clipmill.errors import InputError

MAX_VALUE_CHARACTERS = 1 << 26
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_DECODER = json.JSONDecoder(strict=False, parse_float=str)
# A value that is cut short fails, or ends, no further than this from the cut; strings aside.
_LONGEST_TOKEN = 32


def items_of_lists(chunks: Iterator[str], origin: str) -> Iterator[tuple[str, object]]:
    """Each item of each list, with the list's key. Values that are not lists are passed over.

    Fractions stay text: most belong to outlines that nobody reads, and converting them would take most of the time.
    """
    text = _Text(chunks, origin)
    if not text.takes("{"):
        raise InputError(f"{origin} does not hold a JSON object.")
    for _ in text.members("}"):
        key = text.value()
        if not isinstance(key, str) or not text.takes(":"):
            raise text.error("a name in quotes and a colon are expected")
        if text.takes("["):
            yield from ((key, text.value()) for _ in text.members("]"))
        else:
            text.value()
    if text.next_character():
        raise text.error("more follows the end of the object")


class _Text:
    def __init__(self, chunks: Iterator[str], origin: str) -> None:
        self._chunks = chunks
        self._origin = origin
        self._held = ""
        self._place = 0
        self._lines_before = 0

    def next_character(self) -> str:
        """After any space; nothing at the end."""
        while True:
            self._place = _SPACE.match(self._held, self._place).end()  # type: ignore[union-attr]
            if self._place < len(self._held) or not self._read_more():
                return self._held[self._place : self._place + 1]

    def takes(self, character: str) -> bool:
        if self.next_character() != character:
            return False
        self._place += 1
        return True

    def members(self, closing: str) -> Iterator[None]:
        """Stops before each member of a list or an object. A comma may follow the last."""
        while not self.takes(closing):
            yield
            if not self.takes(",") and self.next_character() != closing:
                raise self.error(f"a comma or {closing} is expected")

    def value(self) -> object:
        self.next_character()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._place)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._held) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    self._place = error.pos
                    raise self.error(error.msg.removesuffix(" at").removesuffix(" starting").lower()) from None
            except (RecursionError, ValueError):
                raise self.error("a value is nested too deeply, or has too many digits") from None
            else:
                if end <= len(self._held) - _LONGEST_TOKEN or not self._read_more():  # 12 may go on as 12.5
                    self._place = end
                    return value

    def error(self, reason: str) -> InputError:
        line = self._lines_before + self._held.count("\n", 0, self._place) + 1
        near = self._held[self._place : self._place + 30]
        where = f"line {line:,}, at {near!r}" if near else "its end, as if it were truncated"
        return InputError(f"{self._origin} is not JSON: {reason} ({where}). Save or download it again.")

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long value is parsed only a few times."""
        parts = [self._held[self._place :]]
        if len(parts[0]) > MAX_VALUE_CHARACTERS:
            raise self.error(f"one value is over {MAX_VALUE_CHARACTERS:,} characters")
        wanted = max(1, len(parts[0]))
        while wanted > 0 and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            wanted -= len(chunk)
        if len(parts) == 1:
            return False
        self._lines_before += self._held.count("\n", 0, self._place)
        self._held, self._place = "".join(parts), 0
        return True
