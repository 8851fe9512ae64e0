"""From a table, a folder or loose tars to shuffled, indexed shards."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from clipmill.curation.output import OutputFolder, Receipt, refuse_overlap
from clipmill.errors import DamagedSampleError, InputError, Problem, listing
from clipmill.images.decode import decode_image
from clipmill.images.encode import common_extension, encode_image
from clipmill.options.data import ReadOptions
from clipmill.parallel import map_in_order
from clipmill.seeds import derive_seed
from clipmill.shards.manifest import Manifest
from clipmill.shards.patterns import find_shards
from clipmill.shards.writer import Sample, split_into_shards, write_shard
from clipmill.sources.autodetect import holds_shards, open_file_list
from clipmill.sources.file_list import STRAY, FileList
from clipmill.sources.records import Alone, Record, Source, shuffled_numbers
from clipmill.sources.subset_source import select_subset
from clipmill.sources.uids import SubsetFile, sample_uid, stored_members, with_uid
from clipmill.storage.journal import REJECTED
from clipmill.storage.urls import Place, is_within, place_of
from clipmill.terminal import log, progress

_ROWS_PER_TASK = 16
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class PackOptions:
    shard_size: int
    shuffle: bool
    resize: int | None
    workers: int
    overwrite: bool


def pack(sources: str, folder: Place, config: ReadOptions, options: PackOptions) -> Manifest:
    """Several `sources` are joined by `::`."""
    for source in sources.split("::"):
        if holds_shards(source):
            if is_within(folder, place_of(source)):
                raise InputError(f"{folder} holds the input, or would become part of it. Choose another output folder.")
            refuse_overlap(folder, find_shards(source, compressed=True))
        elif folder.resolve() == place_of(source).resolve():
            raise InputError(f"{folder} is the input itself. Choose another output folder, or a subfolder.")
    rows = open_file_list(sources, config)
    rows.check(max_fraction=1)
    settings = options.shard_size, options.shuffle, options.resize, config.seed, config.max_image_pixels
    job = [rows.checksum, repr(settings)]
    chosen: Source = rows
    if config.subset:
        if "::" in config.subset:
            raise InputError(
                "pack takes one --subset for all its sources. Join them with `clipmill filter --name union`."
            )
        [chosen] = select_subset([rows], SubsetFile.read(config.subset), config.index_cache, Alone())
        job.append(chosen.fingerprint)
    output = OutputFolder(folder, f"pack-{derive_seed(*job):016x}", options.overwrite)
    with output.opened() as finished:
        return finished or _Packer(rows, chosen, output, config, options).run()


@dataclass(frozen=True)
class _Packer:
    rows: FileList
    chosen: Source  # all of them, or a subset
    output: OutputFolder
    config: ReadOptions
    options: PackOptions

    def run(self) -> Manifest:
        self.output.claim()
        receipts = self.output.receipts()
        done = [receipts[number] for number in itertools.takewhile(receipts.__contains__, itertools.count())]
        trailing = self._write_rest(done)
        undecodable = [*(problem for receipt in done for problem in receipt.problems), *trailing]
        if not done:
            raise InputError(f"No image of {self.rows.origin} is usable:{listing(undecodable, 5)}")
        problems = self.rows.problems + undecodable
        if undecodable:
            log.warning(f"{len(undecodable):,} image(s) are unusable:{listing(undecodable, 5)}")
        if problems:
            lost = sum(problem.kind != STRAY for problem in problems)
            others, path = len(problems) - lost, self.output.path / REJECTED
            log.warning(f"{lost:,} sample(s) and {others:,} other file(s) are left out: see {path}")
        names = {"classnames.txt": "".join(f"{' '.join(name.split())}\n" for name in self.rows.class_names)}
        return self.output.finish([receipt.facts for receipt in done], problems, names if self.rows.class_names else {})

    def _write_rest(self, done: list[Receipt]) -> list[Problem]:
        """Add to `done` until the rows run out. Returns the problems that follow the last shard."""
        place = int(done[-1].tallies["next_place"]) if done else 0
        problems: list[Problem] = []
        tasks = range(place, len(self.chosen), _ROWS_PER_TASK)

        def usable_samples() -> Iterator[Sample]:
            nonlocal place
            for outcome in itertools.chain.from_iterable(map_in_order(self._prepare, tasks, self.options.workers)):
                place += 1
                advance(1)
                if isinstance(outcome, Problem):
                    problems.append(outcome)
                else:
                    yield outcome

        with progress("packing", len(self.chosen), place) as advance:
            for samples in split_into_shards(usable_samples(), self.options.shard_size):
                facts = write_shard(self.output.path / f"{len(done):08}.tar", samples)
                done.append(Receipt(facts, problems.copy(), {"next_place": place}))
                self.output.record(len(done) - 1, done[-1])
                problems.clear()
        return problems

    def _prepare(self, first: int) -> list[Sample | Problem]:
        places, seed = (
            range(first, min(first + _ROWS_PER_TASK, len(self.chosen))),
            derive_seed(self.config.seed, "pack"),
        )
        numbers = shuffled_numbers(places, len(self.chosen), seed) if self.options.shuffle else places
        return [self._convert(record) for record in self.chosen.read(numbers)]

    def _convert(self, record: Record) -> Sample | Problem:
        """Every image is decoded, so that none that is packed can fail in training."""
        data, extension, resize = record.image, common_extension(record.image), self.options.resize
        try:
            pixels = decode_image(data, self.config.max_image_pixels)
            if resize and max(pixels.shape[:2]) > resize:
                data, extension = encode_image(pixels, "jpg", _JPEG_QUALITY, resize), "jpg"
            elif extension is None:
                data, extension = encode_image(pixels, "png", _JPEG_QUALITY), "png"
        except DamagedSampleError as error:
            return Problem("undecodable", record.origin, str(error))
        members = {extension: data} | {name: record.members[name] for name in stored_members(record.members)}
        return record.key, with_uid(members, sample_uid(record.key, record.members, record.image))
