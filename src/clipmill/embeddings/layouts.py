"""Copies of a store in the layouts of DataComp and clip-retrieval, made part by part."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from numpy.typing import NDArray

from clipmill.embeddings.options import LayoutName
from clipmill.embeddings.store import Store
from clipmill.storage.files import entries_of, publish
from clipmill.storage.urls import Place

_COLUMNS = ("uid", "key", "caption", "score", "original_width", "original_height", "image_embedding", "text_embedding")


@dataclass(frozen=True)
class Layout:
    store: Store
    name: LayoutName
    arch: str  # DataComp's name for the model, in its columns

    @property
    def folder(self) -> Place:
        return self.store.folder / (f"_datacomp_{self.arch}" if self.name == "datacomp" else "_clip_retrieval")

    def missing_parts(self) -> list[int]:
        home = self._table_path(0).parent
        present = {entry.name for entry in entries_of(home)} if home.is_dir() else set()
        return [part for part in range(self.store.part_count) if self._table_path(part).name not in present]

    def write(self, part: int) -> None:
        """The table comes last, so it shows that the part is whole."""
        rows = self.store.table(part, [*_COLUMNS, "source_path"])
        images, texts = (self._halves(rows, f"{side}_embedding") for side in ("image", "text"))
        if self.name == "datacomp":
            arrays = {f"{self.arch}_img": images, f"{self.arch}_txt": texts}
            _save(self.folder / f"{part:08}.npz", lambda file: np.savez(file, allow_pickle=False, **arrays))
            names = {"caption": "text", "score": f"clip_{self.arch}_similarity_score"}
        else:
            _save(self.folder / "img_emb" / f"img_emb_{part:08}.npy", lambda file: np.save(file, images))
            _save(self.folder / "text_emb" / f"text_emb_{part:08}.npy", lambda file: np.save(file, texts))
            rows = rows.drop_columns("key").append_column(
                "key", pyarrow.compute.coalesce(rows["source_path"], rows["key"])
            )
            names = {"key": "image_path", "score": "similarity"}
        table = pyarrow.table({names.get(name, name): rows[name] for name in _COLUMNS if "embedding" not in name})
        _save(self._table_path(part), lambda file: pyarrow.parquet.write_table(table, file))

    def _table_path(self, part: int) -> Place:
        if self.name == "datacomp":
            return self.folder / f"{part:08}.parquet"
        return self.folder / "metadata" / f"metadata_{part:08}.parquet"

    def _halves(self, rows: pyarrow.Table, column: str) -> NDArray[np.float16]:
        return self.store.vectors(rows, column).astype(np.float16)


def _save(path: Place, write: Callable[[io.BytesIO], None]) -> None:
    write(contents := io.BytesIO())  # NumPy seeks, which an upload cannot
    path.parent.mkdir(parents=True, exist_ok=True)
    with publish(path) as file:
        file.write(contents.getbuffer())
