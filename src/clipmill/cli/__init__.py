"""The command line. Each command is a module with `add_arguments` and `run`, imported only when it is called."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn

import clipmill
from clipmill.cluster.mailbox import Mailbox
from clipmill.errors import ClipmillError, InputError, did_you_mean
from clipmill.registry import RECIPE_COMMANDS
from clipmill.terminal import printable, show_logs

COMMANDS = {
    "demo": "generate a small dataset, train on it and evaluate",
    "train": "train a model, or resume a run from its checkpoint",
    "eval": "measure zero-shot accuracy, retrieval or DataComp's suite",
    **{name: command.purpose for name, command in RECIPE_COMMANDS.items()},
    "embed": "store the embeddings and scores of a dataset",
    "export": "write a model as a folder that another library loads",
    "report": "write an HTML report on one or several runs",
    "samples": "list the samples of one step of a run",
    "pack": "turn a table, a folder or loose tars into shuffled, indexed shards",
    "reshard": "copy a subset of a DataComp pool into new shards",
    "filter": "select a subset by scores, captions or image sizes",
    "dedupe": "select a subset without duplicate images or leaks of an evaluation set",
    "search": "search stored embeddings for the images that match a text or an image",
    "inspect": "check data, and show what training will see",
    "index": "index tar shards before training",
    "doctor": "check that this machine or allocation is fit for a training job",
    "submit": "submit training or another long command to SLURM",
    "supervise": "in a SLURM script, run a command and requeue the job when it should continue",
}
_HELP_FLAGS = {"-h", "--help"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            message = f"{message[:200]}. Put quotes around patterns and values with spaces"
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    exit_code = _exit_code_of(list(sys.argv[1:] if argv is None else argv))
    if mailbox := Mailbox.find():
        mailbox.note_exit(exit_code)
    return exit_code


def _exit_code_of(words: list[str]) -> int:
    show_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a caption need not fit the locale
    try:
        _dispatch(words[1:] if words[:1] == ["--"] else words)  # torchrun may leave its separator in
        sys.stdout.flush()
    except ClipmillError as error:
        return _fail(str(error), error.exit_code)
    except KeyboardInterrupt:
        return _fail("interrupted", 1)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.strerror is None:
            raise
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror, 1)
    return 0


def build_parser(command: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=f"clipmill {command}", description=COMMANDS[command], allow_abbrev=False)
    module_of(command).add_arguments(parser)
    return parser


def parse_command(command: str, words: list[str]) -> argparse.Namespace:
    """Flags may have underscores. What follows `--` is left as it is."""
    parser = build_parser(command)
    end = words.index("--") if "--" in words else len(words)
    own = [re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: flag.group().replace("_", "-"), word) for word in words[:end]]
    asks_for_help = not _HELP_FLAGS.isdisjoint(own)
    if command in ("train", "demo", "doctor") and (asks_for_help or _unknown_flags(own, parser)):
        module_of("train").add_flags_of_recipe(parser, [word for word in own if word not in _HELP_FLAGS], asks_for_help)
    if unknown := _unknown_flags(own, parser):
        _refuse_flag(unknown[0], parser, command)
    return parser.parse_args(own + words[end:])


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in _HELP_FLAGS:
        commands = "".join(f"\n  {name:<9} {purpose}" for name, purpose in COMMANDS.items())
        more = "`clipmill COMMAND --help` lists a command's options, and `clipmill --version` prints the version."
        print(f"usage: clipmill COMMAND [options]\n{commands}\n\n{more}")
        return
    command, *words = words
    if command == "--version":
        print(f"clipmill {clipmill.__version__}")
        return
    if command not in COMMANDS:
        raise InputError(f"{command} is not a command.{did_you_mean(command, COMMANDS)} See `clipmill --help`.")
    module_of(command).run(parse_command(command, words))


def module_of(command: str) -> ModuleType:
    return import_module(RECIPE_COMMANDS[command].module if command in RECIPE_COMMANDS else f"clipmill.cli.{command}")


def _unknown_flags(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    flags = (word.partition("=")[0] for word in words)
    return [flag for flag in flags if re.fullmatch(r"--[\w-]+", flag) and flag not in parser._option_string_actions]


def _refuse_flag(flag: str, parser: argparse.ArgumentParser, command: str) -> NoReturn:
    from clipmill.options.open_clip_compat import refuse_if_missing

    if command in ("train", "doctor"):
        refuse_if_missing(flag[2:].replace("-", "_"))
    hint = did_you_mean(flag, parser._option_string_actions)
    if " -- " in (parser.usage or ""):
        hint += " The command to run goes after --."
    raise InputError(f"{flag} is not an option of `{parser.prog}`.{hint}")


def _fail(message: str, exit_code: int) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return exit_code
