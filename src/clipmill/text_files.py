"""Text as editors and spreadsheets really save it."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator

from clipmill.errors import InputError
from clipmill.storage.urls import Place
from clipmill.terminal import log

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_HIGH_BYTE_RUN = re.compile(rb"[\x80-\xff]{3,}")


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, or Western text in Windows-1252.

    Raises `UnicodeDecodeError` for anything else, where a guess would give nonsense.
    """
    if encoding := _wide_encoding(data):
        return data.decode(encoding)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        if _judge([data]) != "cp1252":
            raise
        return data.decode("cp1252")


def open_text(
    path: Place, encoding: str | None = None, *, chunk: int | None = None, flag: str | None = "--csv-encoding"
) -> Iterator[str]:
    """A file's lines, with their ends, or else pieces of `chunk` characters.

    Stray bytes in an otherwise sound file become lone surrogates. `flag` gives the `encoding`, if users can.
    """
    cure = "Save it as UTF-8" + f", or give {flag}" * bool(flag)
    with path.open("rb") as file:
        encoding = encoding or _wide_encoding(file.read(4096))
        file.seek(0)
        encoding = encoding or _judge(iter(lambda: file.read(1 << 22) + file.readline(1 << 22), b""))
    if encoding is None:
        raise InputError(f"{path} is neither UTF-8 nor Western text. {cure}.")
    if encoding == "cp1252":
        log.info(f"note: {path} is not UTF-8, and is read as Windows-1252{f'; {flag} changes that' * bool(flag)}.")
    try:
        with io.TextIOWrapper(path.open("rb"), encoding, "surrogateescape", newline="") as text:
            for line in iter(lambda: text.read(chunk), "") if chunk else text:
                yield line.removeprefix("\ufeff")  # files that were joined have a mark at each seam
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{path} does not read as {encoding} ({error}). {cure}.") from None


def _wide_encoding(opening: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if opening.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of its Latin letters.
    if b"\0" in opening[:4]:
        for encoding, halves in (("utf-16-le", opening[1:200:2]), ("utf-16-be", opening[:200:2])):
            if 2 * halves.count(0) > len(halves):
                return encoding
    return None


def _judge(chunks: Iterable[bytes]) -> str | None:
    """UTF-8 if most of what is not ASCII is that. Any bytes pass as Windows-1252, but its accents come singly."""
    sound = stray = in_runs = 0
    for chunk in chunks:
        if not chunk.isascii():
            text = chunk.decode(errors="surrogateescape")
            own_stray = len(_STRAY_BYTE.findall(text))
            stray += own_stray
            sound += len(text) - len(text.encode("ascii", "ignore")) - own_stray
            in_runs += sum(map(len, _HIGH_BYTE_RUN.findall(chunk))) if own_stray else 0
    if sound >= stray:
        return "utf-8"
    return "cp1252" if 4 * in_runs <= stray else None
