"""Text as editors and spreadsheets really save it."""

import codecs
import io
import re
from collections.abc import Iterator

from clipmill.errors import InputError
from clipmill.storage.urls import Place
from clipmill.terminal import log

_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CODE_PAGES = (*(f"cp{number}" for number in range(1250, 1258)), "cp932", "cp949", "gb18030", "big5")
_SAMPLE_BYTES = 1 << 22
# In English with a rare £ or ñ, other code pages score as well as cp1252. To be chosen, they must lead by this much.
_LEAD_OVER_WESTERN = 0.01


def decode_text(data: bytes) -> str:
    """A whole file. Raises `UnicodeDecodeError` if no encoding fits."""
    return data.decode(_detect(data) or "utf-8").removeprefix("\ufeff")


def decode_caption(data: bytes) -> str:
    """Unicode or Windows-1252 only: one caption is too short to tell code pages apart."""
    if _may_be_wide(data):
        return decode_text(data)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        if _is_mostly_utf8(data) or not _may_be_western(data):
            raise
        return data.decode("cp1252")


def open_text(
    path: Place, encoding: str | None = None, *, chunk: int | None = None, flag: str | None = "--csv-encoding"
) -> Iterator[str]:
    """A file's lines, with their ends, or else pieces of `chunk` characters.

    Stray bytes in an otherwise sound file become lone surrogates. `flag` gives the `encoding`, if users can.
    """
    cure = f"Save it as UTF-8, or give {flag}" if flag else "Save it as UTF-8"
    with path.open("rb") as file:
        if not encoding and _may_be_wide(opening := file.read(4)):
            encoding = _detect(opening + file.read(_SAMPLE_BYTES))
    start = 0
    if not encoding:
        # ASCII reads alike in every code page, so detection waits for other bytes and needs no pass of its own.
        for piece in _pieces(path, "ascii", 0, chunk):
            if not piece.isascii():
                break
            start += len(piece)
            yield piece
        else:
            return
        with path.open("rb") as file:
            file.seek(start)
            encoding = _detect(file.read(len(piece) + _SAMPLE_BYTES))
        if encoding is None:
            raise InputError(f"The encoding of {path} is not clear. {cure}.")
        if encoding in _CODE_PAGES:
            log.info(f"note: {path} is not UTF-8, and is read as {encoding}. Is that wrong? {cure}.")
    try:
        for piece in _pieces(path, encoding, start, chunk):
            yield piece.removeprefix("\ufeff")  # files that were joined have a mark at each seam
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{path} does not read as {encoding} ({error}). {cure}.") from None


def _pieces(path: Place, encoding: str, start: int, chunk: int | None) -> Iterator[str]:
    with io.TextIOWrapper(path.open("rb"), encoding, "surrogateescape", newline="") as text:
        text.buffer.seek(start)
        yield from iter(lambda: text.read(chunk), "") if chunk else text


def _detect(data: bytes) -> str | None:
    if not _may_be_wide(data):
        if _is_mostly_utf8(data):  # chardet rules UTF-8 out for one stray byte, which should cost only its row
            return "utf-8"
        # chardet looks only at the start, so leave out the lines and JSON strings that tell it nothing.
        data = b"\n".join(part for part in re.split(rb'[\r\n"]', data) if not part.isascii())
    import chardet  # slow to import

    guesses = chardet.detect_all(
        data, ignore_threshold=True, include_encodings=_UNICODE + _CODE_PAGES, compat_names=False
    )
    western = next((guess["confidence"] for guess in guesses if guess["encoding"] == "cp1252"), 0)
    if guesses[0]["encoding"] and guesses[0]["confidence"] >= western + _LEAD_OVER_WESTERN:
        return guesses[0]["encoding"]
    return "cp1252" if _may_be_western(data) else None


def _may_be_wide(data: bytes) -> bool:
    """UTF-16 and UTF-32 begin with a byte-order mark, or with the zero bytes of a Latin letter."""
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:4]


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.decode(errors="ignore")
    sound_characters = len(text) - len(text.encode("ascii", "ignore"))
    stray_bytes = len(data) - len(text.encode())
    return sound_characters >= stray_bytes


def _may_be_western(data: bytes) -> bool:
    """Any bytes pass as Windows-1252, but its accents seldom come three in a row."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data)]
    return 4 * sum(length for length in runs if length >= 3) <= sum(runs)
