"""Beginning a store or taking it up again, and writing its files."""

import json
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray

from clipmill.embeddings.store import INFO_FILE, ROWS_IN_A_GROUP, Store, StoreInfo
from clipmill.errors import InputError
from clipmill.options.base import flag_of
from clipmill.options.data import LoaderOptions
from clipmill.storage.files import entries_of, publish, publish_text, remove_tree, remove_unfinished
from clipmill.storage.urls import Place

_SMALLEST_PART, _LARGEST_PART = 256, 16384
_ENOUGH_PARTS = 256
# The data's fingerprint stands for where it is, and these others change no row.
_PLACES = ("train_data", "data_root", "subset", "caption_table")
_FREE_OPTIONS = {*_PLACES, "stream", *LoaderOptions.model_fields} - {"max_image_pixels"}


def usual_part_size(records: int) -> int:
    """A part is what a rank takes on and what a kill loses. It depends on the data alone, so the files do too."""
    return min(_LARGEST_PART, max(_SMALLEST_PART, 1 << (records // _ENOUGH_PARTS).bit_length() >> 1))


def refuse_other_files(folder: Place) -> None:
    if folder.is_dir() and not (folder / INFO_FILE).is_file():
        others = [entry.name for entry in entries_of(folder) if not entry.name.startswith(".")]
        if others:
            raise InputError(f"{folder} is not a store, and holds other files, such as {others[0]}. Give a new folder.")


def begin_store(folder: Place, info: StoreInfo, *, overwrite: bool) -> Store:
    """The caller holds the folder. Finished parts stay, if they come from the same model and data."""
    if overwrite and (folder / INFO_FILE).is_file():
        _empty(folder)
    elif earlier := Store.find(folder):
        if difference := _difference(earlier.info, info):
            raise InputError(f"{folder} was made {difference}. Give another folder, or pass --overwrite.")
        info = info.model_copy(update={"part_size": earlier.info.part_size})
    remove_unfinished(folder)
    publish_text(folder / INFO_FILE, info.model_dump_json(indent=2) + "\n")
    return Store(folder, info)


def write_part(path: Place, schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch]) -> None:
    """The file appears only if `batches` ends without an error."""
    plain = [field.name for field in schema if not pyarrow.types.is_list(field.type)]
    compression = dict.fromkeys(plain, "zstd")  # embeddings do not compress
    with (
        publish(path) as file,
        pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False, compression=compression) as writer,
    ):
        waiting = schema.empty_table()
        for batch in batches:
            waiting = pyarrow.concat_tables([waiting, pyarrow.Table.from_batches([batch])])
            while len(waiting) >= ROWS_IN_A_GROUP:
                writer.write_table(waiting[:ROWS_IN_A_GROUP])
                waiting = waiting[ROWS_IN_A_GROUP:]
        if len(waiting):
            writer.write_table(waiting)


def as_lists(matrix: NDArray[np.floating], present: Sequence[bool]) -> pyarrow.ListArray:
    """A column with the matrix's rows where `present` is true, and nulls elsewhere."""
    is_present = np.asarray(present, bool)
    offsets = np.concatenate([[0], is_present.cumsum() * matrix.shape[1]]).astype(np.int32)
    return pyarrow.ListArray.from_arrays(offsets, pyarrow.array(matrix.ravel()), mask=pyarrow.array(~is_present))


def _difference(earlier: StoreInfo, now: StoreInfo) -> str | None:
    if earlier.kind != now.kind:
        return f"for {earlier.kind}"
    if earlier.model.digest != now.model.digest:
        return f"with another model, or other weights: {earlier.model.options['model']}"
    before, after = earlier.data.options | earlier.settings, now.data.options | now.settings
    for name in sorted((before.keys() | after.keys()) - _FREE_OPTIONS):
        if before.get(name) != after.get(name):
            return f"with {flag_of(name)} {json.dumps(before[name])}" if name in before else f"without {flag_of(name)}"
    if earlier.data.fingerprint != now.data.fingerprint:
        return f"from other data: {earlier.data.records:,} samples of {earlier.data.options['train_data']}"
    if earlier.data.files != now.data.files:
        return f"from {earlier.data.options['train_data']}, whose cells or files have been changed or copied since"
    return None


def _empty(folder: Place) -> None:
    """Only of the store's own files. The description stays until it is replaced, so a kill leaves a store."""
    for entry in entries_of(folder):
        if entry.is_folder and entry.name.startswith("_"):
            remove_tree(folder / entry.name)
        elif re.fullmatch(r"\d{8}\.parquet", entry.name):
            (folder / entry.name).unlink()
