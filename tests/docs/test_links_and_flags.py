"""Every link, anchor and flag in the documentation exists."""

import re
from fnmatch import filter as matching
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from clipmill.cli import COMMANDS, build_parser

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z\d_*-]*(?![\w*-])")  # not placeholders such as --no-X
# Of torchrun, SLURM and other programs.
OTHER_FLAGS = {"--nproc-per-node", "--max-restarts", "--batch", "--signal", "--exclusive", "--pty", "--qos"}
OTHER_FLAGS |= {"--mem", "--logdir", "--version"}
LACKING = "What clipmill lacks"  # tests/config/test_other_command_lines.py checks the flags under this heading

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    """As GitHub makes them."""
    found = set()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            name = re.sub(r"[^\w -]", "", "".join(part.content for part in heading.children).lower()).replace(" ", "-")
            found.add(next(each for n in range(100) if (each := f"{name}-{n}" if n else name) not in found))
    return found


def leads_somewhere(link, page):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target.resolve()))


@cache
def flags_of(command):
    return set(build_parser(command)._option_string_actions)


@cache
def flags_of_tools():
    return {flag for path in ROOT.glob("tools/**/*.py") for flag in re.findall(r'"(--[\w-]+)"', path.read_text())}


def code_of(page):
    for token in tokens(page):
        if token.type == "inline" and token.content == LACKING:
            return
        if token.type in ("fence", "code_inline"):
            yield token.content.replace("\\\n", " ")


def declared_in(page):
    """The flags of the recipes that a page writes as examples."""
    return {f"--{name.replace('_', '-')}" for name in re.findall(r"^    (\w+): \w+ = ", page.read_text(), re.MULTILINE)}


def unknown(text, known):
    return [flag for flag in FLAG.findall(text) if not matching(known, flag.replace("_", "-"))]


@each_page
def test_links_and_anchors(page):
    links = [link for token in tokens(page) if (link := token.attrGet("href") or token.attrGet("src"))]
    assert [link for link in links if "://" not in link and not leads_somewhere(link, page)] == []


def test_every_page_is_linked_from_another():
    links = {(page, token.attrGet("href")) for page in PAGES for token in tokens(page) if token.type == "link_open"}
    linked = {(page.parent / link.partition("#")[0]).resolve() for page, link in links}
    assert [page.name for page in PAGES if page not in linked and page != ROOT / "README.md"] == []


def test_the_pages_that_code_and_configs_name():
    files = [
        path for pattern in ("src/**/*.py", "tools/**/*.py", "scale_configs/**/*.yaml") for path in ROOT.glob(pattern)
    ]
    named = {name for path in files for name in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert [name for name in named if not leads_somewhere(name, ROOT / "README.md")] == []


@each_page
def test_each_flag_belongs_to_a_command_or_a_tool(page):
    known = OTHER_FLAGS.union(flags_of_tools(), declared_in(page), *map(flags_of, COMMANDS))
    assert sorted({flag for code in code_of(page) for flag in unknown(code, known)}) == []


@each_page
def test_each_command_line_uses_its_own_commands_flags(page):
    # A command ends with its line, at a pipe or a comment, or where `submit` starts another.
    pattern = re.compile(rf"(?:clipmill| --) ({'|'.join(COMMANDS)})\b(.*?)(?=$| -- | \| | # )", re.MULTILINE)
    wrong = [
        f"{command} {flag}"
        for code in code_of(page)
        for command, words in pattern.findall(code)
        for flag in unknown(words, flags_of(command) | declared_in(page))
    ]
    assert wrong == []
