"""`dedupe`: a subset without duplicate pictures, and without the pictures of an evaluation set."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import xxhash
from numpy.typing import NDArray

from clipmill.config.arguments import PathName, public_function
from clipmill.curation.metadata import Metadata, numbers_in
from clipmill.curation.neighbours import Neighbours
from clipmill.curation.options import DEFAULT_ARCH, DEFAULT_PROBES, DEFAULT_THRESHOLD, Arch, DedupeOptions, Preference
from clipmill.curation.review import Card, Review, near_the_threshold, write_page
from clipmill.curation.vector_file import Rows, VectorFile
from clipmill.errors import InputError
from clipmill.shards.subsets import UID, Uids, read_subset, save_subset, scratch_beside, sorted_uids
from clipmill.storage.files import publish
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log, track

_SIDES = ("original_width", "original_height")
_REASONS = ("exact duplicate", "near duplicate", "leak")
_ROWS_TO_CHECK = 1000
_OTHER_THRESHOLDS = (0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.999)
# What is held in memory for each sample. `row` numbers it within its folder.
_SAMPLE = np.dtype(
    [("uid", UID), ("folder", "i4"), ("row", "i8"), ("merit", "f4"), ("picture", "i8"), ("caption", "u8")]
)


@dataclass(frozen=True)
class DedupeResult:
    """How many samples were kept, and how many were dropped for each reason."""

    samples: int  # in the subset that was written
    exact_duplicates: int  # the same bytes as an image that is kept
    near_duplicates: int
    leaks: int
    missed_fraction: float  # of the kept images, an estimate of those whose duplicate or leak the clusters hid


@public_function()
def dedupe(
    store: PathName,
    output: PathName,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    against: PathName | Sequence[PathName] = (),
    leaks_only: bool = False,
    subset: PathName | None = None,
    prefer: Preference = "score",
    keep_captions: bool = False,
    probes: int = DEFAULT_PROBES,
    exact: bool = False,
    arch: Arch = DEFAULT_ARCH,
    dropped: PathName | None = None,
    html: PathName | None = None,
    data: PathName | Sequence[PathName] | None = None,
) -> DedupeResult:
    """Write a subset with one image of each group of duplicates, and without leaks of evaluation sets.

    Args:
        store: A folder that `embed` wrote, or DataComp's metadata with its .npz files.
        output: The .npy file for the uids of the kept samples, which `train` takes as `subset`.
        threshold: Images whose cosine similarity is at least this are duplicates.
        against: Also drop the images that are as near to one in these stores.
        leaks_only: Drop only what `against` finds, and keep the duplicates.
        subset: Look only at the samples in this .npy file.
        prefer: Of each group, keep the best score, the largest image or the first sample.
        keep_captions: Of each group, keep one sample for each distinct caption.
        probes: In a large store, search this many of an image's nearest clusters.
        exact: Compare all pairs also in a large store, which takes quadratic time.
        arch: In DataComp's metadata, use this model's embeddings.
        dropped: List each dropped sample with its reason and its match in this Parquet file.
        html: Write a page of the samples that were kept and dropped near the threshold.
        data: The data that has the images for that page, if it has moved.
    """
    checked = DedupeOptions.checked(**locals())
    folders = [Metadata.open(place_of(name), checked.arch) for name in (checked.store, *checked.against)]
    _check_folders(folders, checked)
    scratch = scratch_beside(place_of(checked.output))
    with tempfile.TemporaryFile(dir=scratch) as file:
        vectors = VectorFile(file)
        samples = _read_samples(folders, checked, vectors, scratch)
        neighbours = Neighbours(vectors, checked.threshold, None if checked.exact else checked.probes)
        outcome = _Outcome.find(samples, neighbours, checked)
    uids = _kept_uids(outcome, folders[0].folder)
    if not len(uids):
        log.warning("The subset is empty.")
    save_subset(place_of(checked.output), uids)
    if checked.dropped:
        _write_dropped(place_of(checked.dropped), outcome, folders)
    if checked.html:
        write_page(place_of(checked.html), _review(outcome, folders, checked.threshold), folders[0], checked.data)
    exact, near, leaks = np.bincount(outcome.reasons(), minlength=3).tolist()
    return DedupeResult(len(uids), exact, near, leaks, outcome.missed_fraction)


def _kept_uids(outcome: "_Outcome", folder: Place) -> Uids:
    """A subset cannot tell apart the samples that share a uid, so one leak among them takes them all."""
    uids, leaks = outcome.samples["uid"], outcome.dropped[outcome.reasons() == 2]
    pool = uids[outcome.samples["folder"] == 0]
    if repeats := len(pool) - len(np.unique(pool)):
        log.warning(
            f"{repeats:,} sample(s) of {folder} repeat an earlier uid. A subset takes only the first sample with "
            "a uid, even if another was the one kept. A uid that is shared with a leaked sample is left out."
        )
    return np.setdiff1d(uids[outcome.kept], uids[leaks])


def _check_folders(folders: list[Metadata], options: DedupeOptions) -> None:
    pool, *others = folders
    for other in others:
        if not (pool.store and other.store):
            log.warning(
                f"Cannot check that the same model embedded {pool.folder} and {other.folder}. Make sure that it did."
            )
        elif pool.store.info.model.digest != other.store.info.model.digest:
            mine, theirs = (each.info.model.options["model"] for each in (pool.store, other.store))
            raise InputError(
                f"{other.folder} was made with another model, or other weights, than {pool.folder}: {theirs} and "
                f"{mine}. Their embeddings cannot be compared. Embed both with one model."
            )
    if options.prefer == "size" and not all(side in pool for side in _SIDES):
        raise InputError(f"--prefer size needs the columns {' and '.join(_SIDES)}, which {pool.folder} lacks.")
    if options.keep_captions and pool.caption_column not in pool:
        raise InputError(f"--keep-captions needs a column named caption or text, which {pool.folder} lacks.")


def _read_samples(folders: list[Metadata], options: DedupeOptions, vectors: VectorFile, scratch: Path) -> np.ndarray:
    """Their embeddings go to `vectors`, in the same order."""
    subset = sorted_uids(read_subset(options.subset), scratch) if options.subset else None
    parts = [np.empty(0, _SAMPLE)]
    for number, metadata in enumerate(folders):
        merits = {"score": [metadata.score_column], "size": _SIDES, "first": []}[options.prefer]
        columns = [name for name in (*merits, "picture_id") if name in metadata.numeric_columns]
        if metadata.caption_column in metadata:
            columns.append(metadata.caption_column)
        start, before = 0, vectors.count
        for path in track(metadata.files, f"reading {metadata.folder.name}", len(metadata.files)):
            for uids, batch, embeddings in metadata.image_embeddings(path, columns):
                part = np.zeros(len(uids), _SAMPLE)
                part["uid"], part["folder"], part["row"] = uids, number, start + np.arange(len(uids))
                if merits and set(merits) <= set(columns):
                    part["merit"] = np.prod([numbers_in(batch, name) for name in merits], axis=0, dtype=float)
                part["picture"] = batch["picture_id"].fill_null(-1).to_numpy() if "picture_id" in columns else -1
                if metadata.caption_column in columns:
                    captions = batch[metadata.caption_column].to_pylist()
                    part["caption"] = [xxhash.xxh3_64_intdigest(repr(text).encode()) for text in captions]
                wanted = slice(None) if number or subset is None else _is_among(uids, subset)
                if len(part := part[wanted]):
                    vectors.append(embeddings[wanted], str(path))
                    parts.append(part)
                start += len(uids)
        if vectors.count == before:
            raise InputError(f"{metadata.folder} has no samples{' of --subset' if start else ''}.")
        if not number and subset is not None:
            found = np.unique(np.concatenate([part["uid"] for part in parts]))
            if (distinct := len(np.unique(subset))) < len(subset):
                log.info(f"note: {options.subset} repeats uids. The result lists each only once.")
            if absent := distinct - len(found):
                log.warning(f"{absent:,} uid(s) of {options.subset} are not in {metadata.folder}, and are left out.")
    return np.concatenate(parts)


def _is_among(uids: Uids, subset: Uids) -> NDArray[np.bool_]:
    return np.searchsorted(subset, uids, "right") > np.searchsorted(subset, uids, "left")


@dataclass(frozen=True)
class _Outcome:
    samples: np.ndarray
    kept: Rows
    dropped: Rows
    match: Rows  # for each sample, the one that replaces it, or else the nearest that could have
    cosine: NDArray[np.float32]
    missed_fraction: float

    @classmethod
    def find(cls, samples: np.ndarray, neighbours: Neighbours, options: DedupeOptions) -> "_Outcome":
        everyone = np.arange(len(samples))
        pool, targets = everyone[samples["folder"] == 0], everyone[samples["folder"] > 0]
        pool = pool[np.argsort(-samples["merit"][pool], kind="stable")]  # the best first, and NaN last
        # Of the samples with the same bytes only one is searched for, and a target comes before all others.
        pictures = np.where(samples["picture"] < 0, -1 - everyone, samples["picture"])
        first = _first_with_the_same(pictures, order := np.append(targets, pool))
        distinct, targets = pool[first[pool] == pool], targets[first[targets] == targets]
        if len(targets):
            neighbours.drop_near(np.sort(distinct), targets)
        if not options.leaks_only:
            neighbours.drop_duplicates(neighbours.kept(distinct))
        missed = _missed_fraction(neighbours, np.sort(neighbours.kept(distinct)), targets, options.leaks_only)

        # From here on, a sample's leader is the kept sample or the target that stands for its picture.
        is_replaced = neighbours.is_dropped(first)
        leader = np.where(is_replaced, neighbours.match[first], first)
        is_leak = samples["folder"][leader] > 0
        is_kept = ~is_leak & (options.leaks_only | (leader == everyone))
        if options.keep_captions:
            pairs = np.rec.fromarrays([leader, samples["caption"]])
            is_kept |= ~is_leak & (_first_with_the_same(pairs, order) == everyone)
        elif others := int((~is_kept & ~is_leak & (samples["caption"] != samples["caption"][leader])).sum()):
            log.info(f"note: {others:,} duplicates have another caption than the kept sample. See --keep-captions.")
        is_own = leader == everyone
        match = np.where(is_own, neighbours.match, leader)
        cosine = np.where(is_own | is_replaced, neighbours.cosine[first], 1).clip(max=1)
        pool = np.sort(pool)
        return cls(samples, pool[is_kept[pool]], pool[~is_kept[pool]], match, cosine, missed)

    def reasons(self) -> NDArray[np.int64]:
        """For each dropped sample, its place in `_REASONS`."""
        own, match = self.samples["picture"][self.dropped], self.samples[self.match[self.dropped]]
        return np.where(match["folder"] > 0, 2, (own != match["picture"]) | (own < 0))


def _first_with_the_same(values: np.ndarray, order: Rows) -> Rows:
    """For each row, the first in this order of all the rows that has the same value."""
    _, firsts, groups = np.unique(values[order], return_index=True, return_inverse=True)
    first = np.empty_like(order)
    first[order] = order[firsts[groups]]
    return first


def _missed_fraction(neighbours: Neighbours, kept: Rows, targets: Rows, leaks_only: bool) -> float:
    if neighbours.is_exact or not len(kept):
        return 0.0
    sample = np.random.default_rng(0).choice(kept, min(len(kept), _ROWS_TO_CHECK), replace=False)
    missed = neighbours.count_missed(sample, targets if leaks_only else np.append(kept, targets))
    cure = " More --probes, or --exact, would find more." if missed else ""
    log.info(f"{missed:,} of {len(sample):,} kept images have a duplicate that the approximate search missed.{cure}")
    return missed / len(sample)


def _write_dropped(path: Place, outcome: _Outcome, folders: list[Metadata]) -> None:
    matches = outcome.samples[outcome.match[outcome.dropped]]
    order = np.argsort(matches["folder"], kind="stable")
    dropped, matches = outcome.dropped[order], matches[order]
    own = folders[0].describe_rows(outcome.samples["row"][dropped])
    theirs = pyarrow.concat_tables(
        metadata.describe_rows(matches["row"][matches["folder"] == number]) for number, metadata in enumerate(folders)
    )
    columns = {
        **{name: own[name] for name in ("uid", "key", "caption")},
        "reason": pyarrow.array(_REASONS).take(outcome.reasons()[order]),
        "cosine": outcome.cosine[dropped],
        "match_store": pyarrow.array([str(metadata.folder) for metadata in folders]).take(matches["folder"].copy()),
        **{f"match_{name}": theirs[name] for name in ("uid", "key", "caption")},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with publish(path) as file:
        pyarrow.parquet.write_table(pyarrow.table(columns), file)


def _review(outcome: _Outcome, folders: list[Metadata], threshold: float) -> Review:
    def cards(rows: Rows) -> list[Card]:
        chosen = rows[near_the_threshold(outcome.cosine[rows], threshold, (1 - threshold) / 2)]
        pairs = ((row, outcome.samples[[row, outcome.match[row]]]) for row in chosen)
        return [
            Card(float(outcome.cosine[row]), [(folders[each["folder"]], int(each["row"])) for each in pair])
            for row, pair in pairs
        ]

    kept, dropped, is_leak = outcome.kept, outcome.dropped, outcome.reasons() == 2
    is_below = (outcome.match[kept] >= 0) & (outcome.cosine[kept] < threshold)
    sections = {"Kept": cards(kept[is_below]), "Dropped as duplicates": cards(dropped[~is_leak])}
    if len(folders) > 1:
        sections["Dropped as leaks"] = cards(dropped[is_leak])
    cosines = outcome.cosine[np.append(kept[is_below], dropped)]
    total = len(kept) + len(dropped)
    counts = {other: total - int((cosines >= np.float32(other)).sum()) for other in _OTHER_THRESHOLDS}
    summary = (
        f"An image is dropped if its cosine similarity with its match, shown on its right, is at least {threshold:g}."
    )
    return Review(f"Duplicates in {folders[0].folder}", summary, total, counts, sections)
