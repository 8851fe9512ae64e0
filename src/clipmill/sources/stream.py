"""The legacy order, which runs that release 0.1.0 began on compressed shards, commands or `--stream` go on in."""

import errno
import hashlib
import io
import itertools
import lzma
import random
import tarfile
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from clipmill import parallel
from clipmill.errors import ClipmillError, InputError, first_line, listing
from clipmill.options.data import ReadOptions
from clipmill.seeds import derive_seed
from clipmill.shards.index import MAX_MEMBER_BYTES
from clipmill.shards.layouts import Layout
from clipmill.shards.members import NeededMembers
from clipmill.shards.patterns import PIPE
from clipmill.shards.samples import LARGE_MEMBER_BYTES
from clipmill.shards.tar import BLOCK, split_name
from clipmill.shards.unpack import Peekable, decompressed, open_stored
from clipmill.shards.validation import stated_counts
from clipmill.sources.records import Record, Team
from clipmill.storage.files import statuses_of
from clipmill.storage.service import Status
from clipmill.terminal import log, track

_SHUFFLE_BUFFER_SAMPLES = 5000
_SHUFFLE_BUFFER_BYTES = 256 << 20
_SAMPLES_FOR_A_FIRST_LOOK = 50
_OR_ALLOW_DAMAGE = "or pass --allow-damaged-shards to use what is left."

Sample = tuple[str, dict[str, bytes]]


class Stream:
    """An iterable data set that acts as a source: it gives as many records as are asked for, whatever their numbers.

    Each epoch shuffles the shards, and divides them among all data loader workers of the job.
    """

    def __init__(self, shards: list[str], count: int, needed: NeededMembers, team: Team, allow_damage: bool) -> None:
        self.shards = shards
        self.fingerprint = ""
        self.stated_counts: dict[str, int] = {}
        self.seed = 0  # the same on all ranks
        self.count = count
        self._image_extensions = needed.image
        self._needed = (*needed.image, *needed.target, "json")
        self._rank, self._ranks = team.rank, team.size
        self._allow_damage = allow_damage
        self._records: Iterator[Record] | None = None

    def __len__(self) -> int:
        return self.count

    def read(self, numbers: Sequence[int]) -> list[Record]:
        self._records = self._records or self._endless()
        records = list(itertools.islice(self._records, len(numbers)))
        if len(records) < len(numbers):  # its first failure ended it
            raise ClipmillError(f"The stream of {self.shards[0]} has ended.")
        return records

    def _endless(self) -> Iterator[Record]:
        worker, workers = parallel.loader_place()
        reader, readers = self._rank * workers + worker, self._ranks * workers
        empty_epochs = 0
        for epoch in itertools.count():
            order = random.Random(derive_seed(self.seed, epoch)).sample(self.shards, len(self.shards))
            # Where there are fewer shards than readers, those that share one take turns at its samples.
            turn, first = divmod(reader, len(order))
            sharers = len(range(first, readers, len(order)))
            parts = (itertools.islice(self.records_in(shard), turn, None, sharers) for shard in order[first::readers])
            draws = random.Random(derive_seed(self.seed, epoch, reader))
            empty_epochs += 1
            for record in _shuffled(itertools.chain.from_iterable(parts), draws):
                empty_epochs = 0
                yield record
            if empty_epochs > 100:
                raise InputError(f"{self.shards[0]} has too few samples for {readers} loaders. Lower --workers.")

    def records_in(self, shard: str) -> Iterator[Record]:
        try:
            count = 0
            for key, members in samples_of(shard, self._needed):
                count += 1
                image = next((members.pop(name) for name in self._image_extensions if name in members), b"")
                yield Record(key, shard, image, members)
            if (stated := self.stated_counts.pop(shard, count)) != count:
                log.warning(f"{shard} has {count:,} samples, not the {stated:,} that the run's length assumes.")
        except DamagedShardError as error:
            if not self._allow_damage:
                raise ClipmillError(f"{error}. Restore it, {_OR_ALLOW_DAMAGE}") from None
            log.warning(f"{error}; the rest of it is lost.")


def open_stream_source(shards: list[str], needed: NeededMembers, options: ReadOptions, team: Team) -> Stream:
    log.warning(
        f"{shards[0]}{' and the rest' if len(shards) > 1 else ''}: read in sequence, with no index. The order then "
        "depends on the ranks and workers, and a resumed run does not continue it exactly."
    )
    stream = Stream(shards, 0, needed, team, options.allow_damaged_shards)
    stream.fingerprint = team.on_main(lambda: _look_first(shards, needed, options))
    stated = team.on_main(lambda: stated_counts([shard for shard in shards if not shard.startswith(PIPE)]))
    if all(shard in stated for shard in shards):
        stream.count = sum(stated[shard] for shard in shards)
    elif options.train_num_samples and "::" not in (options.train_data or ""):
        stream.count = options.train_num_samples
    else:
        log.info("counting the samples; a sizes.json beside the shards, or --train-num-samples, would avoid that")
        stream.count = sum(team.on_all(lambda: _count(stream, shards[team.rank :: team.size])))
    if not stream.count:
        raise InputError(f"There are no samples in {shards[0]}{' or the rest' if len(shards) > 1 else ''}.")
    stream.stated_counts = stated
    return stream


def samples_of(shard: str, needed: Sequence[str] | None = None) -> Generator[Sample, None, None]:
    """Grouped as the index groups them. A sample that damage may have cut is never given.

    A large member is empty unless its extension is `needed`.
    """
    key, members = "", dict[str, bytes]()
    try:
        with ExitStack() as stack:
            stored = stack.enter_context(open_stored(shard))
            file = decompressed(stored, shard)
            if not file.peek(1) and not shard.startswith(PIPE):
                return
            archive = stack.enter_context(tarfile.open(fileobj=(checker := _EndChecker(file)), mode="r|"))
            for member in archive:
                if member.isfile() and (name := split_name(member.name)):
                    if members and (name[0] != key or name[1] in members):
                        yield key, members
                        members = {}
                    limit = MAX_MEMBER_BYTES if needed is None or name[1] in needed else LARGE_MEMBER_BYTES
                    data = archive.extractfile(member) if member.size <= limit else None
                    key, members[name[1]] = name[0], data.read() if data else b""
                archive.members.clear()  # type: ignore[attr-defined]
            checker.check_end(archive.offset)
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):  # no fault of the shard's
            cure = "Run the same command again when it is available."
            raise ClipmillError(f"Cannot read {shard}: {error.strerror}. {cure}") from None
        raise DamagedShardError(f"{shard} is damaged ({first_line(error)})") from None
    if members:
        yield key, members


class DamagedShardError(ClipmillError):
    pass


class _EndChecker(io.RawIOBase):
    """Notes where a stream's last byte that is not zero is, since `tarfile` takes most damage for the end."""

    def __init__(self, file: Peekable) -> None:
        self._file = file
        self._length = self._filled = 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        if filled := len(data.rstrip(b"\0")):
            self._filled = self._length + filled
        self._length += len(data)
        return data

    def check_end(self, offset: int) -> None:
        while self.read(1 << 20):
            pass
        if self._filled > offset or self._length < offset + BLOCK:
            raise EOFError(f"it cannot be read past byte {offset:,}")


def _shuffled(records: Iterable[Record], draws: random.Random) -> Iterator[Record]:
    buffer: list[Record] = []
    size = 0
    for record in records:
        buffer.insert(draws.randint(0, len(buffer)), record)
        size += len(record.image)
        while len(buffer) > _SHUFFLE_BUFFER_SAMPLES or size > _SHUFFLE_BUFFER_BYTES:
            size -= len((chosen := buffer.pop(draws.randrange(len(buffer)))).image)
            yield chosen
    yield from buffer


def _look_first(shards: list[str], needed: NeededMembers, options: ReadOptions) -> str:
    """Missing files and wrong extensions show before step 1. Returns a fingerprint of the sizes and first samples."""
    files = [shard for shard in shards if not shard.startswith(PIPE)]
    statuses = list(zip(files, statuses_of(files), strict=True))
    lost = [name for name, status in statuses if isinstance(status, OSError)]
    if lost and not options.allow_damaged_shards:
        message = f"{len(lost):,} of {len(shards):,} shards are missing or unreadable:{listing(lost)}"
        raise InputError(f"{message}\nRestore them, {_OR_ALLOW_DAMAGE}")
    first: list[Sample] = []
    with suppress(DamagedShardError), closing(samples_of(shards[0])) as samples:  # damage is reported in training
        first += itertools.islice(samples, _SAMPLES_FOR_A_FIRST_LOOK)
    layouts = [Layout(tuple(sorted(members)), (), 1, key, False) for key, members in first]
    if not any(map(needed.are_in, layouts)):
        needed.check([(shards[0], layout) for layout in layouts], options.max_damaged_fraction)
    sizes = [status.size if isinstance(status, Status) else None for _, status in statuses]
    opening = [(key, sorted((name, len(data)) for name, data in members.items())) for key, members in first]
    return hashlib.sha256(ascii([len(shards), sizes, opening]).encode()).hexdigest()[:16]


def _count(stream: Stream, shards: list[str]) -> int:
    count = 0
    for shard in track(shards, "counting samples in shards", len(shards)):
        count += sum(1 for _ in stream.records_in(shard))
    return count
