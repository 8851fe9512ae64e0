"""The command line. Each command is a module with `add_arguments` and `run`, imported only when it is called."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import clipmill
from clipmill.cluster.mailbox import Mailbox
from clipmill.errors import ClipmillError, InputError, did_you_mean
from clipmill.terminal import printable, show_logs

COMMANDS = {
    "demo": "draw a small data set, train on it and evaluate",
    "train": "train or resume a run",
    "eval": "measure zero-shot accuracy, retrieval or DataComp's suite",
    "caption": "describe pictures with a captioner or a CoCa model",
    "export": "write a model as a folder that another library loads",
    "report": "draw one or several runs on a page",
    "samples": "list the samples of one step of a run",
    "pack": "turn a table, a folder or loose tars into shuffled, indexed shards",
    "reshard": "copy a subset of a DataComp pool into new shards",
    "filter": "make a subset from DataComp's metadata",
    "inspect": "check data, and show what training will see",
    "index": "index shards ahead of training",
    "submit": "send training, evaluation or resharding to SLURM",
    "supervise": "in a SLURM script, run a command and requeue the job when it should go on",
}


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
    import_module(f"clipmill.cli.{command}").add_arguments(parser)
    return parser


def parse_command(command: str, words: list[str]) -> argparse.Namespace:
    """Flags may have underscores. What follows `--` is left as it is."""
    parser = build_parser(command)
    end = words.index("--") if "--" in words else len(words)
    own = [re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: flag.group().replace("_", "-"), word) for word in words[:end]]
    _refuse_unknown_flags(own, parser, is_open_clips=command == "train")
    return parser.parse_args(own + words[end:])


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        commands = "".join(f"\n  {name:<9} {purpose}" for name, purpose in COMMANDS.items())
        print(f"usage: clipmill COMMAND [options]\n{commands}\n\n`clipmill COMMAND --help` lists a command's options.")
        return
    command, *words = words
    if command == "--version":
        print(f"clipmill {clipmill.__version__}")
        return
    if command not in COMMANDS:
        raise InputError(f"{command} is not a command.{did_you_mean(command, COMMANDS)} See `clipmill --help`.")
    import_module(f"clipmill.cli.{command}").run(parse_command(command, words))


def _refuse_unknown_flags(words: list[str], parser: argparse.ArgumentParser, *, is_open_clips: bool) -> None:
    from clipmill.options.open_clip_compat import refuse_if_missing

    known = parser._option_string_actions
    for word in words:
        flag = word.partition("=")[0]
        if re.fullmatch(r"--[\w-]+", flag) and flag not in known:
            if is_open_clips:
                refuse_if_missing(flag[2:].replace("-", "_"))
            hint = " The command to run goes after --." * (" -- " in (parser.usage or ""))
            raise InputError(f"{flag} is not an option of `{parser.prog}`.{did_you_mean(flag, known)}{hint}")


def _fail(message: str, exit_code: int) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return exit_code
