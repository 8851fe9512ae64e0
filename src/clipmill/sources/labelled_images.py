"""Images with class labels: class folders, a table, or shards beside a classnames.txt."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clipmill.errors import InputError
from clipmill.options.evaluation import TaskOptions
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.members import NeededMembers
from clipmill.shards.patterns import find_shards
from clipmill.sources.autodetect import holds_shards, open_file_list, refuse_download
from clipmill.sources.clip_benchmark import read_class_names, read_lines, shards_to_score, stated_type
from clipmill.sources.file_list import IMAGE_EXTENSIONS
from clipmill.sources.records import Record, Source, Team
from clipmill.sources.splits import with_val_split
from clipmill.sources.table_files import tables_at
from clipmill.sources.tars import open_tars
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log


@dataclass(frozen=True)
class LabelledImages:
    name: str
    source: Source
    class_names: list[str]
    templates: list[str]  # the data set's own prompts, if any
    is_multilabel: bool = False  # the labels are in an `npy` member, not in `cls`
    renumbering: Sequence[int] | None = None  # the class of each stored label, where they differ

    def describe(self) -> str:
        prompts = ", ".join(repr(self.templates[0].replace("{c}", name)) for name in self.class_names[:2])
        return f"{self.name}: {len(self.source):,} images in {len(self.class_names):,} classes, such as {prompts}"

    def label_of(self, record: Record) -> int:
        text, classes = record.members["cls"].strip()[:20], self.renumbering or range(len(self.class_names))
        if not text.isdigit() or int(text) >= len(classes):
            raise InputError(
                f"{record.key} in {record.origin} has the label {text.decode(errors='replace')!r}, "
                f"but classnames.txt names only classes 0 to {len(classes) - 1}."
            )
        return classes[int(text)]

    def labels_of(self, record: Record) -> list[int]:
        """Of a multilabel set."""
        flags = numbers_of(record)
        if len(flags) != len(self.class_names) or not set(flags) <= {0, 1}:
            raise InputError(
                f"The .npy of {record.key} in {record.origin} needs a 0 or 1 for each of "
                f"the {len(self.class_names)} classes."
            )
        return [label for label, flag in enumerate(flags) if flag]


def numbers_of(record: Record, at_least: int = 1) -> list[float]:
    """The `npy` member: several labels, or the groups that the image is in."""
    try:
        array = np.lib.format.read_array(io.BytesIO(record.members["npy"]), allow_pickle=False)
        if array.dtype.kind in "biuf" and array.size >= at_least and np.isfinite(array).all():
            return array.astype(float).ravel().tolist()
    except (KeyError, ValueError, EOFError):
        pass
    raise InputError(f"{record.key} in {record.origin} needs a .npy member with at least {at_least} plain number(s).")


def open_labelled(
    path: str, options: TaskOptions, team: Team, *, member: str | None = None, assumed_names: Sequence[str] = ()
) -> LabelledImages:
    """`member` holds the labels in shards. A caller with `assumed_names` knows what numbered classes are."""
    root = place_of(path)
    if not root.exists() and not (re.search(r"[{*?[]", path) and (assumed_names or tables_at(path))):
        raise InputError(f"There is nothing at {path}. Give class folders, a table, or a folder with classnames.txt.")
    if not holds_shards(path):
        return _open_loose_files(root, options, names_are_prompts=not assumed_names)
    if (kind := stated_type(root)) == "retrieval":
        raise InputError(f"{path} is a retrieval dataset, with no classes. Give it to --val-data.")
    if (root / "classnames.txt").exists():
        class_names = read_class_names(root / "classnames.txt")
    elif class_names := list(assumed_names):
        log.warning(f"{path} has no classnames.txt: label 0 is taken for {class_names[0]!r}, and so on.")
    else:
        raise InputError(f"{path} has neither folders of images nor a classnames.txt beside its shards.")
    member = member or ("npy" if kind == "multilabel" else "cls")
    needed = NeededMembers(IMAGE_EXTENSIONS, (member,), cure=f"Each image needs its label in a .{member} member")
    shards = shards_to_score(root) if root.is_dir() else find_shards(path)
    refuse_download(shards, options.index_cache)
    source = open_tars(ShardCatalog.from_manifests(shards), needed, team, cache=options.index_cache)
    templates = list(filter(None, read_lines(root / "zeroshot_classification_templates.txt")))
    return LabelledImages(root.name, source, class_names, templates, is_multilabel=kind == "multilabel")


def _open_loose_files(root: Place, options: TaskOptions, *, names_are_prompts: bool) -> LabelledImages:
    listing = open_file_list(
        str(root),
        with_val_split(options),
        needs_labels=True,
        names_are_prompts=names_are_prompts,
        is_for_evaluation=True,
    )
    if len(listing.class_names) < 2 and (len(listing) or root.is_dir()):
        raise InputError(f"{root} has fewer than two classes. Give a folder with a subfolder of images for each.")
    listing.check(options.max_damaged_fraction)
    return LabelledImages(root.name, listing, listing.class_names, [])
