"""Which of a picture's folders is its class."""

import itertools
from collections import defaultdict

from clipmill.terminal import log

Folders = dict[str, list[str]]  # of each picture, from the top


def shared_levels(paths: Folders) -> int:
    return len(list(itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths.values(), strict=False))))


def class_of_each(paths: Folders, origin: str, takes_leaves: bool) -> dict[str, str]:
    """The first folder in which the paths differ; failing that, the one that they are all in."""
    shared = shared_levels(paths)
    own = {name: folders[shared:] or folders[-1:] for name, folders in paths.items()}
    if takes_leaves:
        chosen = {name: folders[-1:] for name, folders in own.items()}
    elif all(map(_is_filed_by_initial, own.values())):
        chosen = {name: folders[1:] for name, folders in own.items()}
    else:
        chosen = {name: folders[:1] for name, folders in own.items()}
        _warn_of_merged_folders(own, origin)
    return {name: " ".join(folders).replace("_", " ") for name, folders in chosen.items()}


def _is_filed_by_initial(folders: list[str]) -> bool:
    """As in `a/arch` and `c/church/indoor`."""
    return len(folders) > 1 and folders[0].isalpha() and folders[0].lower() == folders[1][:1].lower()


def _warn_of_merged_folders(paths: Folders, origin: str) -> None:
    leaves = defaultdict(set)
    for folders in filter(None, paths.values()):
        leaves[folders[0]].add("/".join(folders))
    if merged := next((sorted(own) for own in leaves.values() if len(own) > 1), None):
        log.warning(
            f"The classes of {origin} are its top folders, so {merged[0]} and {merged[1]} are one class. "
            "Pass --leaf-classes to take each image's own folder instead."
        )
