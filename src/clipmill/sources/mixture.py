"""Opening the sources of `--train-data`, each with its own options, subset and caption keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from clipmill.errors import InputError, Problem
from clipmill.options.data import ReadOptions
from clipmill.options.per_source import options_by_source
from clipmill.shards.index import uid_in
from clipmill.shards.pool import Pool
from clipmill.shards.samples import with_members
from clipmill.sources.autodetect import Part, PartOpener, open_pairs, open_with_optional_captions
from clipmill.sources.caption_join import Coverage, join_caption_tables
from clipmill.sources.captions import Captions
from clipmill.sources.file_list import FileList
from clipmill.sources.json_keys import check_json_keys
from clipmill.sources.lanes import LaneSource
from clipmill.sources.records import Head, Record, Source, Team
from clipmill.sources.shard_set import ShardSet
from clipmill.sources.stream import Stream
from clipmill.sources.subset_source import select_subset
from clipmill.sources.tars import TarSource
from clipmill.sources.uids import MARK, SubsetFile, are_stable
from clipmill.terminal import log

_RECORDS_TO_JUDGE_BY = 8


@dataclass(frozen=True)
class OpenedParts:
    sources: list[Source]  # one for each `::` part
    shard_count: int
    left_out: list[Problem]  # the rows and files of tables and folders
    remote_pools: list[Pool]  # which are read by position over a network
    streams: list[Stream | LaneSource]
    coverages: list[Coverage]  # of the sources that have a caption table
    file_lists: list[FileList]  # the tables and folders, whole


@dataclass(frozen=True)
class WithMembers:
    """A source whose records have further members."""

    whole: Source
    members: Mapping[str, bytes]

    def __len__(self) -> int:
        return len(self.whole)

    @property
    def fingerprint(self) -> str:
        return self.whole.fingerprint

    def read(self, numbers: Sequence[int]) -> list[Record]:
        return [each._replace(members=with_members(each.members, self.members)) for each in self.whole.read(numbers)]


def open_parts(options: ReadOptions, team: Team, open_part: PartOpener | None = None) -> OpenedParts:
    """Open and check each source of `--train-data`; apply `--subset`, `--max-train-samples` and `--caption-table`."""
    names, own_options, parts = (options.train_data or "").split("::"), options_by_source(options), []
    open_part = open_part or open_pairs
    shares_json_key = len(names) > 1 and options.json_text_key and "::" not in options.json_text_key
    for number, name in enumerate(names):
        if shares_json_key and open_part in (open_pairs, open_with_optional_captions):
            part, own_options[number] = _open_with_any_captions(name, own_options[number], team, open_part)
        else:
            part = open_part(name, own_options[number], team)
        parts.append(part)
    sources = with_own_options(parts, own_options, options, team)
    if options.max_train_samples:
        sources = _heads(sources, options.max_train_samples)
    sources, coverages = join_caption_tables(sources, own_options, options, team)
    for coverage in coverages:
        log.info(coverage.describe())
    pools = [part.pool for part in parts if isinstance(part, TarSource)]
    shard_count = sum(len(pool.shards) for pool in pools)
    shard_count += sum(len(part.shards) for part in parts if isinstance(part, Stream))
    shard_count += sum(len(part.names) for part in parts if isinstance(part, ShardSet))
    return OpenedParts(
        sources,
        shard_count,
        [problem for part in parts if isinstance(part, FileList) for problem in part.problems],
        [pool for pool in pools if pool.is_remote],
        [source for source in sources if isinstance(source, Stream | LaneSource)],
        coverages,
        [part for part in parts if isinstance(part, FileList)],
    )


def with_own_options(
    parts: Sequence[Source | ShardSet], own_options: Sequence[ReadOptions], options: ReadOptions, team: Team
) -> list[Source]:
    """Each opened part under its subset, with records that say where their captions are."""
    for key, own in {own.json_text_key: own for own in own_options if own.json_text_key}.items():
        alike = [part for part, other in zip(parts, own_options, strict=True) if other.json_text_key == key]
        team.on_main(partial(check_json_keys, alike, own))
    sources = _with_subsets(parts, options, team)
    captions, usual = [Captions.from_options(own) for own in own_options], Captions.from_options(options)
    return [s if own == usual else _with_captions(s, own) for s, own in zip(sources, captions, strict=True)]


def _with_subsets(parts: Sequence[Source | ShardSet], options: ReadOptions, team: Team) -> list[Source]:
    """The sources that name one subset are matched together, so a uid that two of them have counts once."""
    names, subsets = (options.train_data or "").split("::"), [own.subset for own in options_by_source(options)]
    files = team.on_main(lambda: {path: SubsetFile.read(path) for path in dict.fromkeys(subsets) if path})
    if len(parts) > 1 and options.subset in files and not files[str(options.subset)].has_stable_uids:
        has_uids = team.on_main(lambda: list(map(_has_uids, parts)))
        for number in range(len(parts)):
            if any(has_uids) and not has_uids[number]:
                log.info(
                    f"note: {names[number]} is not a pool with uids for --subset to choose by, so all of it is used. "
                    "To choose from it too, name a subset for each source: --subset FILE::FILE."
                )
                subsets[number] = None
    sources: dict[int, Source] = {}
    for subset in filter(None, dict.fromkeys(subsets)):
        numbers = [number for number, own in enumerate(subsets) if own == subset]
        selected = select_subset([parts[number] for number in numbers], files[subset], options.index_cache, team)
        sources.update(zip(numbers, selected, strict=True))
    for number, part in enumerate(parts):
        if number not in sources:
            sources[number] = _counted(part, team) if isinstance(part, ShardSet) else part
    return [sources[number] for number in range(len(parts))]


def _counted(shards: ShardSet, team: Team) -> LaneSource:
    if not len(source := LaneSource(shards, shards.counts(team))):
        raise InputError(f"There are no samples in {shards.names[0]}{' or the rest' if len(shards.names) > 1 else ''}.")
    return source


def _has_uids(part: Source | ShardSet) -> bool:
    """Of its own: the stable ones that `pack` writes do not count."""
    if isinstance(part, ShardSet):
        uids = (uid_in(sample.members.get("json", b"")) for sample in part.first)
        return any(uid and not uid.endswith(MARK) for uid in uids)
    return isinstance(part, TarSource) and any(
        (entries["has_uid"] & ~are_stable(entries["uid"])).any() for _, entries in part.pool.entries()
    )


def _heads(sources: list[Source], most: int) -> list[Source]:
    if any(isinstance(source, Stream) for source in sources):
        raise InputError("--max-train-samples cannot cut shards that are read in sequence. Name fewer of them.")
    total = max(1, sum(map(len, sources)))
    counts = [-(-len(source) * most // total) for source in sources]
    return [s.head(n) if isinstance(s, LaneSource) else Head(s, n) for s, n in zip(sources, counts, strict=True)]


def _with_captions(source: Source, captions: Captions) -> Source:
    if isinstance(source, Stream):
        raise InputError("Shards in the legacy order cannot have caption keys of their own. Start a new run.")
    if isinstance(source, LaneSource):
        return replace(source, added_members=captions.as_members())
    return WithMembers(source, captions.as_members())


def _open_with_any_captions(
    name: str, options: ReadOptions, team: Team, open_part: PartOpener
) -> tuple[Part, ReadOptions]:
    """A source that knows nothing of the mixture's `--json-text-key` keeps its text members."""
    by_json, by_text = Captions.from_options(options), options.model_copy(update={"json_text_key": None})

    def has_captions(part: Part, captions: Captions) -> bool:
        return isinstance(part, Stream) or team.on_main(lambda: any(map(captions.are_in, _first_records(part))))

    refusal, first_try = None, None
    try:
        if has_captions(first_try := open_part(name, options, team), by_json):
            return first_try, options
    except InputError as error:
        refusal = error
    try:
        part = open_part(name, by_text, team)
        if not has_captions(part, by_json) and has_captions(part, Captions.from_options(by_text)):
            log.info(f"note: {name} has nothing under --json-text-key, so its captions come from --text-key.")
            return part, by_text
    except InputError as error:
        refusal = refusal or error
    if first_try is None:
        raise refusal or AssertionError
    return first_try, options


def _first_records(part: Part) -> list[Record]:
    if isinstance(part, ShardSet):
        return part.first_records()
    return part.read(range(min(len(part), _RECORDS_TO_JUDGE_BY)))
