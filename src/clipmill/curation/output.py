"""The output folder of `pack` and `reshard`: resumable, and complete only once it has its manifest."""

import errno
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from clipmill.errors import ClipmillError, InputError, Problem, listing
from clipmill.parallel import map_in_threads
from clipmill.shards import index, manifest
from clipmill.shards.layouts import Layout
from clipmill.shards.manifest import Manifest, ShardFacts
from clipmill.storage.files import entries_of, publish_text, remove_tree, remove_unfinished, statuses_of, threads_for
from clipmill.storage.journal import REJECTED, write_problems
from clipmill.storage.lock import exclusive_use
from clipmill.storage.service import Status
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log

_NUMBERED = re.compile(r"\d+(\.tar|_stats\.json)")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SIDE_FILES = ("sizes.json", "meta.json", "sample_ids.npy", "missing_uids.txt", "classnames.txt", REJECTED)


class Receipt(NamedTuple):
    """Says that a shard is done, and holds what the end of the job needs to know of it."""

    facts: ShardFacts
    problems: list[Problem]
    tallies: dict[str, float]


@dataclass(frozen=True)
class OutputFolder:
    path: Place
    job: str  # a hash of the input and of the options that decide the bytes
    overwrite: bool
    shared: bool = False  # other parts of the job write here at the same time

    @contextmanager
    def opened(self) -> Iterator[Manifest | None]:
        """Yield the manifest if this job is finished already. Otherwise plan, and then `claim`."""
        stored = None if self.overwrite else manifest.read_manifest(self.path)
        if stored and stored.job == self.job:
            intact = _are_intact(stored.paths, stored.rows["bytes"].tolist())
            broken = [os.path.basename(path) for path, sound in zip(stored.paths, intact, strict=True) if not sound]
            if broken:
                raise InputError(
                    f"{self.path} has lost shards. Pass --overwrite to write it again:{listing(broken, 3)}"
                )
            remove_tree(self._work.parent)
            log.info(f"{self.path} is finished already.")
            yield stored
            return
        self._earlier_output()  # raises now, before any time goes into planning
        with self._needing_room(), nullcontext() if self.shared else exclusive_use(self._work.parent):
            self._work.mkdir(parents=True, exist_ok=True)
            try:
                yield None
            except InputError:
                # A corrected command should need no --overwrite, where this one has written no shard.
                if not self.shared and not (self._own_claim.is_file() and any(self.path.glob("*.tar"))):
                    self._own_claim.unlink(missing_ok=True)
                    remove_tree(self._work if self._claims() else self._work.parent)
                raise

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on disk for the plan. Beside a bucket it is temporary, and a restarted job plans again."""
        with nullcontext(self._work) if isinstance(self._work, Path) else tempfile.TemporaryDirectory() as folder:
            yield Path(folder)

    def claim(self) -> None:
        """Make the folder this job's. Nothing that was there is deleted before this."""
        for stage in self._earlier_output():
            list(map_in_threads(_remove, stage, threads_for(self.path)))
        publish_text(self._own_claim, "")
        if self._claims() != [self._own_claim]:  # of two parts that race, at least one sees the other
            raise InputError(f"Parts with different input or options write to {self.path}. Empty it, and start again.")

    def receipts(self, numbers: Iterable[int] | None = None) -> dict[int, Receipt]:
        """Of the shards that are done and intact, in order."""
        present = {int(path.stem) for path in self._work.glob("[0-9]*.json")}
        wanted = sorted(present if numbers is None else present.intersection(numbers))
        found = list(map_in_threads(_read_receipt, [self._work / f"{n}.json" for n in wanted], threads_for(self.path)))
        intact = _are_intact([str(self.path / r.facts.name) for r in found], [r.facts.bytes for r in found])
        return {number: receipt for number, receipt, sound in zip(wanted, found, intact, strict=True) if sound}

    def record(self, number: int, receipt: Receipt) -> None:
        publish_text(self._work / f"{number}.json", json.dumps(receipt, default=asdict))

    def finish(self, shards: Sequence[ShardFacts], problems: Iterable[Problem], texts: Mapping[str, str]) -> Manifest:
        """Write the other files, and then the manifest."""
        write_problems(self.path / REJECTED, problems)
        sizes = json.dumps({shard.name: shard.samples for shard in shards}, indent=1)
        for name, text in {"sizes.json": sizes, **texts}.items():
            publish_text(self.path / name, text)
        for folder in (self.path, self.path / index.FOLDER_NAME):
            remove_unfinished(folder)
        manifest.write_manifest(self.path, self.job, shards)
        remove_tree(self._work.parent)
        written = manifest.read_manifest(self.path)
        assert written
        return written

    @contextmanager
    def _needing_room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise ClipmillError(
                f"Cannot write to {error.filename or self.path}: {error.strerror}. The finished shards are "
                "intact: free some space, and the same command continues after them."
            ) from None

    @property
    def _work(self) -> Place:
        return self.path / manifest.WORK_FOLDER / self.job

    @property
    def _own_claim(self) -> Place:
        return self._work.with_name(f"{self.job}.claim")

    def _claims(self) -> list[Place]:
        return list(self._work.parent.glob("*.claim"))

    def _earlier_output(self) -> list[list[Place]]:
        """What an earlier job left, if it may be replaced. Files that might be somebody's own never are."""
        # The files are listed first, because a part claims the folder before it writes any.
        names = {entry.name for entry in entries_of(self.path)} if self.path.is_dir() else set()
        claims, stored = self._claims(), manifest.read_manifest(self.path)
        if claims == [self._own_claim]:
            return []
        recorded = list(map(os.path.basename, stored.paths)) if stored else []
        recorded += [_read_receipt(path).facts.name for path in self._work.parent.glob("*/[0-9]*.json")]
        shards = {name for name in names if _NUMBERED.fullmatch(name)} | names.intersection(recorded)
        earlier = shards | (names.intersection(_SIDE_FILES) if shards or stored or claims else set())
        foreign = {name for name in names - earlier if name.endswith(".tar") or name in _SIDE_FILES}
        if manifest.NAME in names and not stored:
            foreign.add(manifest.NAME)
        if foreign:
            shown = listing(sorted(foreign), 5)
            raise InputError(f"{self.path} has files that would be lost or mixed in. Choose another folder:{shown}")
        if not self.overwrite:
            cure = "or pass --overwrite to delete what is there"
            if claims:
                raise InputError(f"{self.path} was begun with other input or options. Repeat those, {cure}.")
            if earlier or stored:
                raise InputError(f"{self.path} holds other shards. Choose another, {cure}.")
            return []
        # In this order, a folder that is half cleared shows as damaged, and the same command can finish clearing it.
        stages = [earlier - shards, shards, names & {manifest.NAME, index.FOLDER_NAME}]
        others = [claim.with_name(claim.stem) for claim in claims if claim != self._own_claim]
        return [*([self.path / name for name in stage] for stage in stages), others, claims]


def refuse_overlap(output: Place, inputs: Iterable[str]) -> None:
    """Overwriting must never reach the input."""
    folder = output.resolve()
    for place in map(place_of, inputs):
        if folder in (place.resolve().parent, place.parent.resolve()):
            raise InputError(f"{output} holds the input ({place.name}). Choose another output folder.")


def _are_intact(paths: Sequence[str], sizes: list[int]) -> list[bool]:
    pairs = zip(statuses_of(paths), sizes, strict=True)
    return [isinstance(status, Status) and status.size == size for status, size in pairs]


def _read_receipt(path: Place) -> Receipt:
    (name, samples, size, checksum, digest, layouts), problems, tallies = json.loads(path.read_bytes())
    facts = ShardFacts(name, samples, size, checksum, digest, list(map(Layout.from_json, layouts)))
    return Receipt(facts, [Problem(*problem) for problem in problems], tallies)


def _remove(path: Place) -> None:
    with suppress(FileNotFoundError):
        if path.is_file():
            path.unlink()
        else:
            remove_tree(path)
