"""The rows of a caption table, as any program writes it: uids with their captions, in one file or many."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence

from clipmill.errors import DamagedSampleError, InputError, Problem, did_you_mean
from clipmill.options.data import DataOptions
from clipmill.sources.archives import files_in_folder
from clipmill.sources.arrow_tables import arrow_rows
from clipmill.sources.captions import MAX_CAPTION_CHARACTERS, non_empty_texts
from clipmill.sources.cells import Cells, texts_in, value_at
from clipmill.sources.columns import ColumnChooser, is_unnamed, plain
from clipmill.sources.table_files import ARROW, TABLE_SUFFIXES, tables_at
from clipmill.sources.tables import READERS
from clipmill.storage.files import status_of
from clipmill.storage.urls import Place, place_of

_UID = re.compile(r"[0-9a-fA-F]{32}")
_SAMPLE_ROWS = 16


def table_files(name: str) -> list[Place]:
    """A file, those of a pattern, or those in a folder."""
    if (place := place_of(name)).is_dir():
        _refuse_unfinished_store(place)
        names = [file for file, _ in files_in_folder(place) if not re.search(r"(^|/)_", file)]
        kinds = ([file for file in names if file.lower().endswith(kind)] for kind in (ARROW, TABLE_SUFFIXES))
        files = [place / file for file in next(filter(None, kinds), [])]  # beside Parquet files, the rest are notes
    else:
        files = [file for file in tables_at(name) if file.suffix.lower() in READERS]
    if not files:
        raise InputError(
            f"There is no caption table at {name}. Give a Parquet, CSV or JSON Lines file with the columns uid and "
            "caption, a folder or a pattern of such files, or the output of `clipmill caption`."
        )
    return files


def caption_rows(path: Place, column: str | None) -> Iterator[tuple[bytes, list[str]] | Problem]:
    """Each row's uid and captions, or what is wrong with it."""
    # To the readers, a uid names a picture. So they also find rows without a header, and JSON that is keyed by uid.
    chooser = ColumnChooser(
        DataOptions(csv_img_key="uid"), needs_labels=False, needs_text=False, names_classes=False, is_on_disk=_is_uid
    )
    if not status_of(path).size:  # as a rank without samples leaves
        return
    contents = READERS[path.suffix.lower()](path, chooser)
    if not (opening := [row for _, row in itertools.islice(contents.rows(None), _SAMPLE_ROWS)]):
        return
    uid_name = _uid_column(path, contents.names, [row for row in opening if isinstance(row, dict)])
    text_name = _caption_column(path, [name for name in contents.names if name != uid_name], column, chooser)
    is_arrow = path.suffix.lower() in ARROW
    for where, row in arrow_rows(path, columns=[uid_name, text_name]) if is_arrow else contents.rows(text_name):
        try:
            if isinstance(row, str):
                raise DamagedSampleError(row)
            if not _is_uid(uid := str(value_at(row, uid_name) or "").strip()):
                raise DamagedSampleError(f"its uid {uid[:40]!r} is not 32 hexadecimal digits")
            texts = non_empty_texts(texts_in(value_at(row, text_name)))
            if any(len(text) > MAX_CAPTION_CHARACTERS for text in texts):
                raise DamagedSampleError(f"its caption is over {MAX_CAPTION_CHARACTERS:,} characters")
            yield bytes.fromhex(uid), [text.replace("\r\n", "\n").replace("\r", "\n") for text in texts]
        except DamagedSampleError as error:
            yield Problem("rejected", where, str(error))


def _is_uid(text: str) -> bool:
    return _UID.fullmatch(text) is not None


def _uid_column(path: Place, names: Sequence[str], rows: Sequence[Cells]) -> str:
    found = [name for name in names if plain(name) == "uid"]
    found = found or [name for name in names if any(_is_uid(str(row.get(name))) for row in rows)]
    if len(found) != 1:
        raise InputError(
            f"{path} needs one column named uid, as `clipmill inspect DATA --uids` gives it. {_found(names)}"
        )
    return found[0]


def _caption_column(path: Place, names: Sequence[str], given: str | None, chooser: ColumnChooser) -> str:
    if given:
        if not (found := [name for name in names if plain(name) == plain(given)]):
            raise InputError(f"{path} has no column {given!r}.{did_you_mean(given, names)} {_found(names)}")
        return given if given in found else found[0]
    # Beside `synthetic_caption`, a column `caption` or `text` would hold the old ones.
    found = [name for name in names if "caption" in plain(name) or chooser.candidates("caption", [name])]
    found = found or [name for name in names if not is_unnamed(name)] or list(names)
    if len(found) != 1:
        raise InputError(
            f"Which column of {path} has the new captions? Name it with --caption-table-key. {_found(names)}"
        )
    return found[0]


def _found(names: Sequence[str]) -> str:
    return f"The columns found: {', '.join(repr(name[:40]) for name in names[:30]) or 'none'}"


def _refuse_unfinished_store(folder: Place) -> None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # any other folder
        info = json.loads((folder / "_store.json").read_bytes())
        present = {file for file, _ in files_in_folder(folder)}
        parts = range(-(-info["data"]["records"] // info["part_size"]))
        if missing := sum(f"{part:08}.parquet" not in present for part in parts):
            raise InputError(
                f"{folder} lacks {missing:,} of its {len(parts):,} files. Run the command that began it again."
            )
