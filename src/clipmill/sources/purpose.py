"""Telling whether evaluation data has classes or captions."""

import os

from clipmill.errors import InputError
from clipmill.options.common import TaskOptions
from clipmill.shards.members import split_extensions
from clipmill.shards.patterns import PIPE
from clipmill.sources.archives import files_in_folder
from clipmill.sources.autodetect import holds_shards, table_at
from clipmill.sources.clip_benchmark import stated_type
from clipmill.sources.columns import ColumnChooser
from clipmill.sources.file_list import is_image_name
from clipmill.sources.tables import READERS
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log


def is_for_retrieval(path: str, options: TaskOptions) -> bool:
    root = place_of(path)
    if "::" in path or path.startswith(PIPE):
        return True
    if not root.exists() and not any(mark in path for mark in "{*?["):
        raise InputError(f"There is nothing at {path}. Give class folders, a table, or tar shards.")
    if holds_shards(path):
        kind = stated_type(root) if root.is_dir() else "retrieval"
        return kind == "retrieval" if kind else not (root / "classnames.txt").exists()
    if table := table_at(root):
        return _table_has_captions(table, options)
    return not options.template and _most_images_have_captions(root, options)


def _table_has_captions(table: Place, options: TaskOptions) -> bool:
    def objection(*, needs_labels: bool) -> str | None:
        try:
            READERS[table.suffix.lower()](table, ColumnChooser(options, needs_labels))
        except InputError as error:
            return str(error)
        return None

    if options.csv_label_key or options.csv_caption_key:
        return not options.csv_label_key
    to_labels, to_captions = objection(needs_labels=True), objection(needs_labels=False)
    if to_labels and to_captions:
        raise InputError("\n".join(dict.fromkeys([to_captions.partition("\n")[0], *to_labels.split("\n")])))
    if not (to_labels or to_captions or options.template):
        log.warning(f"{table} could hold labels or captions, and is read for labels. Pass --task retrieval if not.")
    return bool(to_labels)


def _most_images_have_captions(root: Place, options: TaskOptions) -> bool:
    extensions = {*split_extensions(options.text_key), "txt", "caption"}
    if options.json_text_key:
        extensions.add("json")
    images, texts = [], set()
    for path, _ in files_in_folder(root):
        stem, extension = os.path.splitext(name := os.path.basename(path).lower())
        if is_image_name(name):
            images.append((name, stem))
        elif extension[1:] in extensions:
            texts.add(stem)
    return 2 * sum(not texts.isdisjoint(names) for names in images) > len(images)
