import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clipmill.config.arguments import PathName, public_function
from clipmill.errors import InputError
from clipmill.notebook import framed
from clipmill.options.values import as_sequence
from clipmill.storage.files import publish_text
from clipmill.storage.urls import Place, place_of


@dataclass(frozen=True)
class Report:
    """A page about one or several runs. A notebook shows it inline."""

    html: str = field(repr=False)
    path: Place | None  # None if it was not written to a file

    def _repr_html_(self) -> str:
        return framed(self.html)


@public_function()
def report(runs: PathName | Sequence[PathName], output: PathName | None = None) -> Report:
    """Draw the curves, scores and example images of one or several runs on an HTML page.

    Args:
        runs: A run folder, on disk or in a bucket, or a list of several to compare.
        output: Also write the page to this file.
    """
    from clipmill.report.history import read_history
    from clipmill.report.page import draw_page

    path = None if output is None else place_of(output)
    if path and path.is_dir():
        raise InputError(f"-o {path} is a folder. Give a file, such as {path / 'report.html'}.")
    places = (place_of(str(run)) for run in as_sequence(runs))
    if not (folders := list(dict.fromkeys(Path(os.path.abspath(f)) if isinstance(f, Path) else f for f in places))):
        raise InputError("Give at least one run folder.")
    page = draw_page([read_history(folder, name) for folder, name in zip(folders, _names(folders), strict=True)])
    if path:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            publish_text(path, page)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Give another -o.") from None
    return Report(page, path)


def _names(folders: Sequence[Place]) -> list[str]:
    """As few of the paths' last parts as tell them apart."""
    paths = [str(folder).split("/") for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    choices = (["/".join(parts[-depth:]) for parts in paths] for depth in depths)
    return next(names for names in choices if len(set(names)) == len(names))
