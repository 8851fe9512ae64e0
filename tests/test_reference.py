"""docs/reference is generated from the code, and must not fall behind it."""

import re

import pytest

import clipmill
import clipmill.extending
from clipmill.cli import COMMANDS, build_parser
from clipmill.config.train_config import TrainConfig
from clipmill.options.base import flag_of
from tools import reference


@pytest.fixture(scope="module")
def pages():
    return reference.pages()


def test_the_reference_is_up_to_date(pages):
    stale = [name for name, text in pages.items() if (reference.FOLDER / name).read_text(encoding="utf-8") != text]
    assert stale == [], "Run `make reference`, and commit docs/reference."


def test_the_reference_does_not_depend_on_the_machine(pages, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("clipmill.cli.arguments.usable_cores", lambda: 977)
    assert reference.pages() == pages


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "train"])
def test_every_flag_in_the_help_of_a_command_is_listed(pages, command):
    section = pages["commands.md"].split(f"\n## clipmill {command}\n")[1].split("\n## ")[0]
    flags = re.findall(r"^  (?:-\w(?: \S+)?, )?(--[\w-]+)", build_parser(command).format_help(), re.MULTILINE)
    assert [flag for flag in flags if not re.search(rf"^- `[^`]*{flag}[ ,`]", section, re.MULTILINE)] == ["--help"]


def test_every_training_option_is_listed(pages):
    listed = set(re.findall(r"^- `([\w-]+)", pages["train-options.md"], re.MULTILINE))
    assert [name for name in TrainConfig.model_fields if not {name, flag_of(name)} & listed] == []


@pytest.mark.parametrize("module", [clipmill, clipmill.extending])
def test_every_public_name_is_listed(pages, module):
    assert [name for name in module.__all__ if f"### `{module.__name__}.{name}`" not in pages["python.md"]] == []


def test_a_class_is_shown_with_its_fields_and_comments_but_without_bodies_and_private_members(monkeypatch):
    source = '''
@dataclass
class Result:
    """What a run returns."""

    step: int  # counted from 1
    _cache: dict

    def ratio(self) -> float:
        # A comment on the body.
        return 1 / self.step

    def _hidden(self): ...
'''
    monkeypatch.setattr(reference, "source_of", lambda module: source)
    assert reference.definition("any", "Result").splitlines() == [
        *("@dataclass", "class Result:", '    """What a run returns."""', ""),
        *("    step: int  # counted from 1", "", "    def ratio(self) -> float: ..."),
    ]
