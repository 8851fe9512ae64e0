import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from clipmill.errors import InputError
from clipmill.storage.files import publish_text
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=place_of, metavar="RUN", help="Report on these run folders, on disk or in a bucket")
    purpose = "Write the page to this file (default: report.html)"
    add("-o", "--output", type=place_of, default="report.html", metavar="FILE", help=purpose)


def run(arguments: argparse.Namespace) -> None:
    from clipmill.report.history import read_history
    from clipmill.report.page import draw_page

    output: Place = arguments.output
    if output.is_dir():
        raise InputError(f"-o {output} is a folder. Give a file, such as {output / 'report.html'}.")
    folders = list(dict.fromkeys(Path(os.path.abspath(f)) if isinstance(f, Path) else f for f in arguments.runs))
    page = draw_page([read_history(folder, name) for folder, name in zip(folders, _names(folders), strict=True)])
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        publish_text(output, page)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Give another -o.") from None
    print(printable(str(output)))


def _names(folders: Sequence[Place]) -> list[str]:
    """As few of the paths' last parts as tell them apart."""
    paths = [str(folder).split("/") for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    choices = (["/".join(parts[-depth:]) for parts in paths] for depth in depths)
    return next(names for names in choices if len(set(names)) == len(names))
