"""Following a page from top to bottom: bash expands its commands, and this process runs them, to spare the imports."""

import logging
import re
import subprocess
import time
import tomllib
from pathlib import Path
from unittest import mock

from clipmill.cli import main
from tests.support.processes import Job
from tests.support.runs import command

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# With no PATH, every command reaches the handler, which prints its words.
_RECORDER = r"""
set -eu
enable -n cd source
PATH=/nonexistent
cat() { /bin/cat "$@"; }
command_not_found_handle() { printf '%s\0' "$@"; printf '\1'; }
"""


def follow(page, smaller, skip_python=False):
    """Runs every block in the working directory, after the replacements in `smaller`."""
    text = (ROOT / page).read_text()
    for old, new in smaller.items():
        assert old in text, f"{page} no longer has {old}"
        text = text.replace(old, new)
    blocks = [block for block in _BLOCK.findall(text) if not (skip_python and block[0] == "python")]
    assert {language for language, _ in blocks} <= {"sh", "python"}
    script = "".join(code if language == "sh" else f"block {n}\n" for n, (language, code) in enumerate(blocks))
    recorded = subprocess.check_output(["bash", "-c", _RECORDER + script], text=True)
    for line in recorded.split("\1")[:-1]:
        match words := line.split("\0")[:-1]:
            case ["block", number]:
                exec(compile(blocks[int(number)][1], page, "exec"), {"__name__": "__main__"})
            case ["clipmill", "submit", *_]:
                assert main(words[1:]) == 0, words
                _wait_for_slurm()
            case ["clipmill", *rest]:
                assert main(rest) == 0, words
            case ["torchrun", "--nproc-per-node", ranks, "-m", "clipmill", *rest]:
                job = Job(command, rest, ranks=int(ranks))
                assert not any(job.wait()), job.stderr
            case ["python", "-m", "open_clip_train.main", *rest]:
                _train_with_open_clip(rest)
            case ["pip", "install", requirement]:
                _check_installable(requirement)
            case _:
                raise AssertionError(f"{page}: this test cannot run {words}")


def _wait_for_slurm():
    while subprocess.check_output(["squeue", "--me", "--noheader"]):
        time.sleep(0.2)


def _train_with_open_clip(words):
    import open_clip_train.main

    with mock.patch.object(logging.root, "handlers", []), mock.patch("open_clip_train.main.setup_logging"):
        assert not open_clip_train.main.main(words)


def _check_installable(requirement):
    """Tests download nothing, so it must be the project with extras that exist, or part of an extra."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    if own := re.fullmatch(r"\.(?:\[(.+)])?", requirement):
        assert set(own[1].split(",") if own[1] else ()) <= extras.keys()
    else:
        assert any(requirement in names for names in extras.values())
