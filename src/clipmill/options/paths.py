"""Making the paths in options independent of the working directory."""

import os
import re

from clipmill.options.import_paths import DATASET, is_import_path, with_absolute_file


def absolute(path: str) -> str:
    """Make a local path or pattern independent of the working directory; leave URLs and commands alone."""
    if path.startswith(DATASET):
        return DATASET + with_absolute_file(path.removeprefix(DATASET))
    return path if not path or re.match(r"pipe:|\w+://", path) else os.path.abspath(os.path.expanduser(path))


def absolute_sources(names: str) -> str:
    return "::".join(absolute(part.strip()) for part in names.split("::"))


def absolute_weights(name: str) -> str:
    """A tag such as `openai` has neither a folder nor an extension."""
    return absolute(name) if re.search(r"[/.]", name) else name


def absolute_model(name: str) -> str:
    kind, colon, place = name.partition(":")
    is_folder = kind == "local-dir" or (kind == "hf" and os.path.isdir(os.path.expanduser(place)))
    return kind + colon + absolute(place) if is_folder else name


def absolute_encoder(name: str) -> str:
    """For a transformers name or folder, with or without `hf:`, an open_clip name, or an import path."""
    if name != "words":  # the built-in tokenizer, even beside a folder of that name
        place = name if name.startswith("local-dir:") else f"hf:{name.removeprefix('hf:')}"
        name = absolute_model(place).removeprefix("hf:")
    return absolute_code(name)


def absolute_code(name: str) -> str:
    return with_absolute_file(name) if is_import_path(name) else name
