import argparse

from clipmill.api.report import report
from clipmill.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="Report on these run folders, on disk or in a bucket")
    purpose = "Write the page to this file (default: report.html)"
    add("-o", "--output", default="report.html", metavar="FILE", help=purpose)


def run(arguments: argparse.Namespace) -> None:
    print(printable(str(report(arguments.runs, arguments.output).path)))
