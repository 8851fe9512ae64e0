"""Images in files of their own, with what a table or a folder says about them, as a source."""

import errno
import hashlib
import json
import math
import os
import re
import shutil
import stat
import tempfile
from array import array
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import IO, NamedTuple

import xxhash

from clipmill.errors import ClipmillError, InputError, Problem, listing
from clipmill.parallel import map_in_threads
from clipmill.shards.index import MAX_MEMBER_BYTES
from clipmill.shards.manifest import checksum_of
from clipmill.sources.caption_templates import columns_of
from clipmill.sources.captions import MAX_CAPTION_CHARACTERS
from clipmill.sources.records import Record
from clipmill.sources.uids import IDENTITY
from clipmill.storage.files import read_ranges, statuses_of
from clipmill.storage.service import REQUESTS_IN_FLIGHT
from clipmill.storage.urls import is_url
from clipmill.terminal import log

# A picture in one of these is often kept beside its copy in a common format.
RARE_EXTENSIONS = ("heic", "heif", "jp2", "j2k")
_COMMON_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "ppm", "pgm", "jfif")
IMAGE_EXTENSIONS = (*_COMMON_EXTENSIONS, *RARE_EXTENSIONS)
_MAX_BINARY_FIELD = 1024  # longer ones are further pictures, which would all stay in memory
_IDENTITY_BYTES = 16
STRAY = "stray file"  # the kind of problem that is not a lost sample


class Blob(NamedTuple):
    """A file, or a part of one."""

    path: str
    start: int
    size: int

    def read(self) -> bytes:
        try:
            return read_ranges(self.path, [(self.start, self.start + self.size)])[0]
        except OSError as error:
            raise ClipmillError(f"Cannot read {self.path}: {error.strerror}.") from None


class _Row(NamedTuple):
    key: str
    caption: str | None
    label: str
    fields: str  # as JSON
    where: str
    image: Blob


def blob_on_disk(path: str) -> Blob | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return Blob(path, 0, status.st_size) if stat.S_ISREG(status.st_mode) else None


class FileList:
    """Rows are kept as JSON in one buffer: millions of Python objects would be copied into every worker."""

    def __init__(
        self,
        origin: str,
        *,
        needs_labels: bool,
        needs_text: bool = True,
        templates: Sequence[str] = (),
        names_are_prompts: bool = True,
        is_for_evaluation: bool = False,
        keeps_uncaptioned: bool = False,
    ) -> None:
        self.origin = origin
        self.needs_labels = needs_labels  # for evaluation; otherwise each sample needs a caption
        self.needs_text = needs_text  # without it, an image is enough
        self.templates = [template.replace("{}", "{c}") for template in templates if not columns_of(template)]
        self.names_are_prompts = names_are_prompts  # otherwise labels only tell the classes apart
        self.is_for_evaluation = is_for_evaluation
        self.keeps_uncaptioned = keeps_uncaptioned  # captions are read, but a sample may lack one
        self.problems: list[Problem] = []
        self.class_names: list[str] = []
        self._labels: dict[str, int] = {}
        self._rows = bytearray()
        self._ends = array("Q", [0])
        self._identities = bytearray()
        self._key_counts: dict[str, int] = {}
        self._digest = hashlib.sha256()
        self._spool: IO[bytes] | None = None
        self.fingerprint = ""

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(
        self,
        where: str,
        name: str,
        image: Blob,
        captions: Iterable[str],
        label: str | None,
        extras: Mapping[str, object],
        cells: Iterable[object] = (),
    ) -> None:
        """Add a sample, or note why not. `name` is the image's own, from which the key is made.

        The stable uid follows from the image and all `cells` of its row in a table, or else its name.
        """
        texts = [text.replace("\r\n", "\n").replace("\r", "\n").strip() for text in captions if text.strip()]
        if not texts and label:
            texts = [template.replace("{c}", label) for template in self.templates]
        if reason := self._objection(image, texts, label):
            self.reject(where, reason)
            return
        fields = {"source_path": name, **extras}
        if len(texts) > 1:
            fields["captions"] = texts
        caption = texts[0] if texts else None
        self._digest.update(json.dumps([caption, label, texts, image.size]).encode())
        row = _Row(self._unique_key(name), caption, label or "", json.dumps(_as_json(fields)), where, image)
        self._rows += json.dumps(row).encode()
        self._ends.append(len(self._rows))
        self._identities += _identity_of(list(cells) or [name])
        if label:
            self._labels[label] = 0

    def cover(self, digest: str) -> None:
        """Have the fingerprint cover this too. Of the images it otherwise knows only the sizes."""
        self._digest.update(digest.encode())

    def reject(self, where: str, reason: str, kind: str = "rejected") -> None:
        self.problems.append(Problem(kind, where, reason))

    def hold(self, stream: IO[bytes]) -> Blob:
        """Copy bytes that have no file of their own to a temporary one."""
        if self._spool is None:
            self._spool = tempfile.NamedTemporaryFile(prefix="clipmill-")  # noqa: SIM115 (it lives as long as self)
        start = self._spool.tell()
        try:
            shutil.copyfileobj(stream, self._spool)
            self._spool.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            where = tempfile.gettempdir()
            raise ClipmillError(f"{where} has no free space for the images of {self.origin}. Set TMPDIR.") from None
        return Blob(self._spool.name, start, self._spool.tell() - start)

    def finish(self) -> None:
        self.class_names = sorted(self._labels)
        self._labels = {name: number for number, name in enumerate(self.class_names)}
        self.fingerprint, self._key_counts = self._digest.hexdigest()[:16], {}

    @property
    def checksum(self) -> str:
        """Unlike the fingerprint, this also covers the extra fields, and notices an image that was edited."""
        spool = self._spool.name if self._spool else ""
        digest = hashlib.sha256((self.fingerprint + (spool and checksum_of(spool))).encode())
        paths = set()
        for row in map(self._row, range(len(self))):
            digest.update(row.fields.encode())
            paths.add(row.image.path)
        digest.update(repr(statuses_of(sorted(paths - {spool}))).encode())
        return digest.hexdigest()

    @property
    def identities_checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._identities)

    def labels(self) -> list[str]:
        return [self._row(number).label for number in range(len(self))]

    def image_sizes(self) -> list[int]:
        return [self._row(number).image.size for number in range(len(self))]

    def check(self, max_fraction: float) -> None:
        """Report what is left out, and refuse the source if that is too much."""
        lost = [problem for problem in self.problems if problem.kind != STRAY]
        message = f"{len(lost):,} of {len(lost) + len(self):,} samples in {self.origin} are unusable:{listing(lost, 5)}"
        if not len(self):
            raise InputError(message if lost else f"There are no samples in {self.origin}.")
        if len(lost) > max_fraction * (len(lost) + len(self)):
            more = "`clipmill inspect` lists more. " if self.needs_text else ""
            raise InputError(f"{message}\n{more}Raise --max-damaged-fraction to continue without them.")
        if lost:
            log.warning(message)
        if strays := [problem for problem in self.problems if problem.kind == STRAY]:
            log.warning(f"{len(strays):,} file(s) in {self.origin} are not used:{listing(strays, 3)}")

    def read(self, numbers: Sequence[int]) -> list[Record]:
        records = []
        rows = list(map(self._row, numbers))
        threads = REQUESTS_IN_FLIGHT if any(is_url(row.image.path) for row in rows) else 1
        images = map_in_threads(Blob.read, [row.image for row in rows], threads)
        for number, (key, caption, label, fields, where, _), image in zip(numbers, rows, images, strict=True):
            members = {"txt": caption.encode(errors="replace")} if caption else {}
            members["json"] = fields.encode()
            if label:
                members["cls"] = b"%d" % self._labels[label]
            start = number * _IDENTITY_BYTES
            members[IDENTITY] = self._identities[start : start + _IDENTITY_BYTES].hex().encode()
            records.append(Record(key, where, image, members))
        return records

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_spool": None, "_digest": None, "problems": []}  # for workers that are not forked

    def _row(self, number: int) -> _Row:
        key, caption, label, fields, where, image = json.loads(self._rows[self._ends[number] : self._ends[number + 1]])
        return _Row(key, caption, label, fields, where, Blob(*image))

    def _objection(self, image: Blob, texts: list[str], label: str | None) -> str | None:
        if self.needs_text and not self.keeps_uncaptioned and not (label if self.needs_labels else texts):
            return "it has no label" if self.needs_labels else "it has no caption"
        if any(len(text) > MAX_CAPTION_CHARACTERS for text in texts):
            return f"its caption is over {MAX_CAPTION_CHARACTERS:,} characters"
        if image.path.lower().endswith((".heic", ".heif")) and not find_spec("pillow_heif"):
            return "it is a HEIC image; install clipmill with the [heic] extra"
        if image.size > MAX_MEMBER_BYTES:
            return f"its image is over {MAX_MEMBER_BYTES >> 20} MiB"
        return None if is_url(image.path) or os.access(image.path, os.R_OK) else "its image may not be read"

    def _unique_key(self, name: str) -> str:
        """No dot, which would end the key, and no slash; distinct even where file names ignore case."""
        stem = re.sub(r"[^\w-]+", "_", os.path.splitext(re.split(r"[/\\]", name)[-1])[0])[:48].strip("_-") or "sample"
        key = stem
        while key.lower() in self._key_counts:
            self._key_counts[stem.lower()] += 1
            key = f"{stem}-{self._key_counts[stem.lower()]}"
        self._key_counts[key.lower()] = 1
        return key


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def _identity_of(cells: Iterable[object]) -> bytes:
    """Empty cells, and the names and order of the columns, make no difference."""
    values = (value for value in map(_as_json, cells) if value not in (None, ""))
    texts = sorted(value if isinstance(value, str) else json.dumps(value, sort_keys=True) for value in values)
    return xxhash.xxh3_128_digest("\0".join(texts).encode(errors="surrogatepass"))


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex() if len(value) <= _MAX_BINARY_FIELD else None
    return value if value is None or isinstance(value, str | int) else str(value)
