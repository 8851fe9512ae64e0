"""Deciding, before anything is copied, which sample goes where.

The plan is a file with a row for each output sample. An output shard is a range of its rows, or of a permutation
of them, so shards can be written in any order, by any number of workers or machines, with the same bytes.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipmill.curation.reshard_options import ReshardOptions
from clipmill.errors import DamagedSampleError, InputError, Problem
from clipmill.images.blur import FACE_FIELD, Boxes, parse_boxes
from clipmill.seeds import derive_seed
from clipmill.shards.pool import Pool
from clipmill.shards.subsets import SubsetMatcher, save_subset, to_hex
from clipmill.sources.captions import json_fields
from clipmill.sources.records import shuffled_numbers
from clipmill.sources.uid_lists import with_stable_uids
from clipmill.sources.uids import SubsetFile
from clipmill.storage.files import publish, publish_text, read_ranges
from clipmill.storage.urls import is_url
from clipmill.terminal import progress

_ROW = np.dtype([("number", "<u8"), ("copy", "<u4"), ("uid", "V16"), ("boxes_start", "<u8"), ("boxes_end", "<u8")])
_SAMPLES_PER_READ = 64
_SAMPLES_PER_REMOTE_READ = 256


class PlannedSample(NamedTuple):
    number: int  # in the pool
    key: str | None  # None keeps the sample's own
    boxes: Boxes | None


@dataclass(frozen=True)
class ReshardPlan:
    folder: Path
    options: ReshardOptions
    samples: int
    missing_uids: int
    left_out: list[Problem]

    @property
    def shard_count(self) -> int:
        return -(-self.samples // self.options.shard_size)

    def wanted(self, shard: int) -> Iterator[list[PlannedSample]]:
        """An output shard's samples, a few at a time."""
        options, size = self.options, _ROW.itemsize
        places = range(self.samples)[shard * options.shard_size : (shard + 1) * options.shard_size]
        seed = derive_seed(options.seed, "reshard")
        order = shuffled_numbers(places, self.samples, seed) if options.shuffles else places
        at_once = _SAMPLES_PER_REMOTE_READ if any(map(is_url, options.inputs)) else _SAMPLES_PER_READ
        for start in range(0, len(order), at_once):
            own = order[start : start + at_once]
            spans = [(place, place + 1) for place in own] if options.shuffles else [(own[0], own[-1] + 1)]
            stored = read_ranges(self.folder / "rows", [(low * size, high * size) for low, high in spans])
            rows = np.frombuffer(b"".join(stored), _ROW).tolist()
            boxes: list[Boxes | None] = [None] * len(rows)
            if options.needs_boxes:
                parts = read_ranges(self.folder / "boxes", [row[3:] for row in rows])
                boxes = [np.frombuffer(part, "<f8").reshape(-1, 4) for part in parts]
            yield [
                PlannedSample(number, f"{uid.hex()}-{copy}" if options.subset_file else None, own_boxes)
                for (number, copy, uid, _, _), own_boxes in zip(rows, boxes, strict=True)
            ]


def plan_reshard(pool: Pool, options: ReshardOptions, subset: SubsetFile | None, folder: Path) -> ReshardPlan:
    """Reuses the plan in `folder` if it is complete. Parts that plan at the same time write the same bytes."""
    if not (folder / "plan.json").exists():
        matcher = SubsetMatcher(subset.path, folder) if subset else None
        complete = partial(with_stable_uids, options.index_cache) if subset and subset.has_stable_uids else None
        faces = _FaceBoxes(pool, options)
        with publish(folder / "rows") as file, publish(folder / "boxes") as boxes_file:
            with progress("planning", len(pool)) as advance:
                for shard, entries in pool.entries(complete):
                    rows = np.zeros(len(entries), _ROW)
                    rows["number"] = pool.first_numbers[shard] + np.arange(len(entries))
                    rows["uid"] = np.ascontiguousarray(entries["uid"]).view("V16")
                    copies = matcher.copies(entries) if matcher else np.ones(len(entries), np.int64)
                    if options.needs_boxes:
                        faces.attach(shard, entries, rows, copies, boxes_file)
                    rows = np.repeat(rows, copies)
                    rows["copy"] = np.arange(len(rows)) - np.repeat(np.cumsum(copies) - copies, copies)
                    file.write(rows.tobytes())
                    advance(len(entries))
            samples = file.tell() // _ROW.itemsize
        missing = 0
        if matcher:
            missing = matcher.write_missing(folder / "missing_uids.txt")
            save_subset(folder / "sample_ids.npy", matcher.uids)
        publish_text(folder / "plan.json", json.dumps([samples, missing, faces.left_out]))
    samples, missing, left_out = json.loads((folder / "plan.json").read_text())
    if not samples:
        cause = "None of the subset's uids is in the pool" if missing else "No sample of the pool is usable"
        raise InputError(f"{cause}, so there is nothing to write. {subset.how_it_matches if subset else ''}".strip())
    return ReshardPlan(folder, options, samples, missing, [Problem(*problem) for problem in left_out])


class _FaceBoxes:
    """Boxes are found while planning, so that a missing one stops the job before it has written anything."""

    def __init__(self, pool: Pool, options: ReshardOptions) -> None:
        self.left_out: list[Problem] = []
        self._pool = pool
        self._may_drop = options.drop_missing_boxes
        self._table = None
        if options.blur_metadata_map:
            from clipmill.curation.metadata import FaceTable  # a plain copy should not wait for pyarrow

            self._table = FaceTable(options.blur_metadata_map)

    def attach(
        self, shard: int, entries: NDArray[np.void], rows: NDArray[np.void], copies: NDArray[np.int64], file: BinaryIO
    ) -> None:
        """Write the wanted rows' boxes to `file`, and note where. A row whose boxes are unknown gets no copies."""
        places, path = np.flatnonzero(copies), self._pool.shards[shard]
        listed = self._table.look_up(path, entries["uid"][places]) if self._table else [None] * len(places)
        for place, value in zip(places.tolist(), listed, strict=True):
            sample = None
            try:
                if value is None or not entries["has_uid"][place]:  # the sample's own JSON may know
                    [sample] = self._pool.read([int(rows["number"][place])])
                    value = json_fields(sample.members).get(FACE_FIELD)
                rows["boxes_start"][place] = file.tell()
                file.write(parse_boxes(value, FACE_FIELD).astype("<f8").tobytes())
                rows["boxes_end"][place] = file.tell()
            except DamagedSampleError as error:
                uid = f" (uid {to_hex(entries['uid'][place : place + 1])[0]})" if entries["has_uid"][place] else ""
                problem = Problem("no face boxes", f"{sample.key if sample else 'a sample'}{uid} in {path}", str(error))
                if not self._may_drop:
                    cure = "Check --blur-metadata-map, or pass --drop-missing-boxes to leave such samples out."
                    raise InputError(f"{problem.describe()}.\n{cure}") from None
                self.left_out.append(problem)
                copies[place] = 0
