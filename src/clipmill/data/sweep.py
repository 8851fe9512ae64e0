"""One pass of a model over a source, which fills a store. The ranks share its parts, and a relaunch does those left."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Generic, TypeVar

import pyarrow
import torch

from clipmill.contracts import Batch, Damage, Json
from clipmill.data.workers import Loaded, load_in_order
from clipmill.distributed import World
from clipmill.embeddings.source import StoredData, open_source
from clipmill.embeddings.store import Store, StoreInfo
from clipmill.embeddings.writer import begin_store, refuse_other_files, write_part
from clipmill.errors import DamagedSampleError, InputError, listing
from clipmill.options.data import LoaderOptions, ReadOptions
from clipmill.parallel import map_in_threads
from clipmill.sources.records import Prefetcher, Record, Source, UnusableRecord, share_of
from clipmill.sources.snapshots import require_same_snapshots
from clipmill.sources.uids import uid_of
from clipmill.storage.files import entries_of, publish_text, read_small, threads_for
from clipmill.storage.lock import exclusive_use
from clipmill.storage.node_cache import cancel_background
from clipmill.storage.urls import Place
from clipmill.terminal import log, progress

Sample = TypeVar("Sample")
LEFT_OUT = "_left_out"
_IDENTITY = [("uid", pyarrow.string()), ("key", pyarrow.string()), ("record", pyarrow.int64())]
_ALLOWANCE = 10  # in a small data set, a few damaged samples would exceed any fraction
_RECORDS_AHEAD = 4096


class Columns(ABC, Generic[Sample]):
    """What a store has for each sample, besides its uid, key and record number."""

    fields: Sequence[tuple[str, pyarrow.DataType]]

    @abstractmethod
    def read(self, record: Record) -> tuple[Sample, Json]:
        """In a loader worker: the model's input, and the columns that need no model. Raises `DamagedSampleError`."""

    @abstractmethod
    def collate(self, samples: Sequence[Sample]) -> Batch: ...

    @abstractmethod
    def compute(self, batch: Batch, rows: Sequence[Json]) -> dict[str, pyarrow.Array]:
        """The other columns."""

    def writing(self, part: int) -> AbstractContextManager[None]:
        """Around the calls of `compute` for one part, for a further file. It ends before the part's own appears."""
        return nullcontext()


@dataclass(frozen=True)
class StoreResult:
    """A finished store."""

    folder: Place
    samples: int  # that have a row
    left_out: int  # that could not be read


def open_store_source(
    folder: Place, options: ReadOptions, world: World, *, overwrite: bool
) -> tuple[Source, StoredData]:
    """In the order that the store in `folder` began with, if there is one."""
    require_same_snapshots([options.train_data], world)
    world.on_main(lambda: refuse_other_files(folder))
    earlier = None if overwrite else world.on_main(lambda: Store.find(folder))
    if earlier and earlier.info.data.options["train_data"] == options.train_data:
        options = options.model_copy(update={"data_order": earlier.info.data.options["data_order"]})
    return open_source(options, world)


@contextmanager
def held_store(folder: Place, info: StoreInfo, world: World, *, overwrite: bool) -> Iterator[Store]:
    """Begin the store, or take it up again, and keep other jobs out."""
    with ExitStack() as held:

        def begin() -> Store:
            held.enter_context(exclusive_use(folder))
            return begin_store(folder, info, overwrite=overwrite)

        yield world.on_main(begin)


def sweep(
    store: Store, source: Source, columns: Columns[Sample], world: World, batch_size: int, options: LoaderOptions
) -> StoreResult:
    """The ranks do not wait for each other until the end."""
    missing = world.on_main(store.missing_parts)
    if len(missing) < store.part_count:
        log.info(f"{store.folder} has {store.part_count - len(missing):,} of its {store.part_count:,} files already.")
    parts = [missing[place] for place in share_of(len(missing), world)]
    own_count = sum(len(store.records_of(part)) for part in parts)
    schema, damage = pyarrow.schema([*_IDENTITY, *columns.fields]), _DamageLog(store, options)
    loader = _Loader(source, columns, end=store.records_of(parts[-1]).stop if parts else 0)

    def batches_of(part: int) -> list[range]:
        records = store.records_of(part)
        return [records[start : start + batch_size] for start in range(0, len(records), batch_size)]

    def rows_of(part: int) -> Iterator[pyarrow.RecordBatch]:
        damaged: list[Damage] = []
        with columns.writing(part):
            for numbers, each in zip(batches_of(part), loaded, strict=False):
                damaged += each.damaged
                if each.notes:
                    plain = {name: [row[name] for row in each.notes] for name in each.notes[0]}
                    yield pyarrow.RecordBatch.from_pydict(plain | columns.compute(each.batch, each.notes), schema)
                advance(len(numbers))
        damage.add(part, damaged)

    label = store.info.kind if world.size == 1 else f"{store.info.kind} on rank 0 of {world.size}"
    jobs = itertools.chain.from_iterable(map(batches_of, parts))
    workers = options.workers if parts else 0
    with world.timed(f"computing {store.info.kind}"):
        with ExitStack() as stack, torch.no_grad():
            stack.callback(cancel_background)
            loaded = stack.enter_context(load_in_order(loader.load, jobs, workers, world.device, timeout=world.timeout))
            advance = stack.enter_context(progress(label, own_count))
            for part in parts:
                write_part(store.path_of(part), schema, rows_of(part))
        world.gather(None)
    return world.on_main(damage.result)


@dataclass(frozen=True)
class _Loader(Generic[Sample]):
    source: Source
    columns: Columns[Sample]
    end: int  # of this rank's records

    def load(self, numbers: range) -> Loaded:
        samples, rows, damaged = [], [], []
        for number, record in zip(numbers, self.source.read(numbers), strict=True):
            try:
                if isinstance(record, UnusableRecord):
                    raise DamagedSampleError(record.reason or "its caption is empty")
                sample, row = self.columns.read(record)
                rows.append({"uid": uid_of(record), "key": _storable(record.key), "record": number, **row})
                samples.append(sample)
            except DamagedSampleError as error:
                damaged.append(Damage(record.key, record.origin, str(error)))
        if isinstance(self.source, Prefetcher):
            self.source.prefetch(range(self.end)[numbers.start + _RECORDS_AHEAD : numbers.stop + _RECORDS_AHEAD])
        return Loaded(self.columns.collate(samples) if samples else {}, damaged, rows)


class _DamageLog:
    """Each part's list is written before the part, so that it covers earlier launches too."""

    def __init__(self, store: Store, options: LoaderOptions) -> None:
        self._store, self._folder = store, store.folder / LEFT_OUT
        self._fraction = options.max_damaged_fraction
        self._has_earlier_lists = self._folder.is_dir()
        self._limit = self._fraction * store.info.data.records + (_ALLOWANCE if self._fraction else 0)
        self._count = 0

    def add(self, part: int, damaged: Sequence[Damage]) -> None:
        self._count += len(damaged)
        self._refuse_too_many(self._count, [each.describe() for each in damaged])
        path = self._folder / f"{part:08}.jsonl"
        if damaged:
            self._folder.mkdir(exist_ok=True)
            publish_text(path, "".join(json.dumps(each._asdict()) + "\n" for each in damaged))
        elif self._has_earlier_lists:
            path.unlink(missing_ok=True)

    def result(self) -> StoreResult:
        names = [entry.name for entry in entries_of(self._folder)] if self._folder.is_dir() else []
        paths = [self._folder / name for name in names if name.endswith(".jsonl")]
        count = sum(map_in_threads(lambda path: read_small(path).count(b"\n"), paths, threads_for(self._folder)))
        records = self._store.info.data.records
        if count:
            first = [Damage(**json.loads(line)).describe() for line in read_small(paths[0]).splitlines()[:3]]
            self._refuse_too_many(count, first)
            message = f"{count:,} of {records:,} samples cannot be read. {self._folder} lists them:{listing(first)}"
            if count == records:
                raise InputError(message)
            log.warning(message)
        return StoreResult(self._store.folder, records - count, count)

    def _refuse_too_many(self, count: int, examples: Sequence[str]) -> None:
        if count > self._limit:
            raise InputError(
                f"{count:,} samples cannot be read, which is over --max-damaged-fraction "
                f"{self._fraction}:{listing(examples, 3)}\nRaise the limit to continue without them."
            )


def _storable(text: str) -> str:
    """A file's name need not be Unicode, and Parquet's strings must be."""
    return text.encode(errors="backslashreplace").decode()
