"""Telling whether evaluation data has classes or captions."""

import os

from clipmill.errors import InputError
from clipmill.options.evaluation import TaskOptions
from clipmill.shards.members import split_extensions
from clipmill.shards.patterns import PIPE
from clipmill.sources.archives import files_in_folder
from clipmill.sources.autodetect import holds_shards
from clipmill.sources.caption_templates import columns_of
from clipmill.sources.cells import value_at
from clipmill.sources.clip_benchmark import stated_type
from clipmill.sources.file_list import FileList, is_image_name
from clipmill.sources.table_files import tables_at
from clipmill.sources.tables import Table
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log

_WORDS_IN_A_SENTENCE = 4


def is_for_retrieval(path: str, options: TaskOptions) -> bool:
    root = place_of(path)
    if "::" in path or path.startswith(PIPE):
        return True
    if not root.exists() and not any(mark in path for mark in "{*?["):
        raise InputError(f"There is nothing at {path}. Give class folders, a table, or tar shards.")
    if holds_shards(path):
        kind = stated_type(root) if root.is_dir() else "retrieval"
        return kind == "retrieval" if kind else not (root / "classnames.txt").exists()
    if tables := tables_at(path):
        return _table_has_captions(tables[0], options)
    return not options.template and _most_images_have_captions(root, options)


def _table_has_captions(path: Place, options: TaskOptions) -> bool:
    def opened(*, needs_labels: bool) -> Table | str:
        try:
            return Table(path, options, FileList(str(path), needs_labels=needs_labels))
        except InputError as error:
            return str(error)

    if options.csv_label_key or options.csv_caption_key:
        return not options.csv_label_key
    if any(map(columns_of, options.caption_template)):
        return True
    labelled, captioned = opened(needs_labels=True), opened(needs_labels=False)
    if isinstance(labelled, str) and isinstance(captioned, str):
        raise InputError("\n".join(dict.fromkeys([captioned.partition("\n")[0], *labelled.split("\n")])))
    if isinstance(labelled, str) or isinstance(captioned, str) or options.template:
        return isinstance(labelled, str)
    guessed_label, guessed_caption = "label" in labelled.layout.guessed, "caption" in captioned.layout.guessed
    if guessed_caption and not guessed_label:
        return False
    labels, captions = _texts(labelled, labelled.layout.label), _texts(captioned, captioned.layout.caption)
    are_sentences = sum(len(text.split()) for text in captions) >= _WORDS_IN_A_SENTENCE * len(captions)
    if are_sentences if labels == captions else guessed_label:
        return True
    log.warning(f"{path} could hold labels or captions, and is read for labels. Pass --task retrieval if not.")
    return False


def _texts(table: Table, column: str | None) -> list[str]:
    return [str(value_at(row, column or "")) for row in table.sample]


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
