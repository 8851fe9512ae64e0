"""Filling in a batch script, and handing it to sbatch."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from clipmill.errors import ClipmillError, InputError, listing

# A job that is submitted from inside another must not take that one's ranks and resources for its own.
_INHERITED = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|SRUN_CPUS_PER_TASK"
    r"|SLURM_(STEP|PTY|ARRAY|CPU|MEM|GPU|NTASKS|NPROCS|TRES|RESTART)\w*"
)
_ALL_MEMORY = "#SBATCH --mem=0"


def shipped_script(command: str) -> Path:
    """A file of `slurm/`, which is inside an installed package and beside `src/` in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "slurm" / f"{command}.sbatch"
    return installed if installed.exists() else package.parents[1] / "slurm" / installed.name


def read_script(path: Path) -> str:
    try:
        script = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(f"Cannot read the script {path}: {reason}.") from None
    if not re.match(r"#!.*bash", script) or not re.search(r"^\s*[^#\s].*\$\{?@", script, re.MULTILINE):
        raise InputError(
            f'{path} must be a bash script that passes "$@" on to clipmill. '
            f"Start from a copy of one in {shipped_script('train').parent}."
        )
    return script


def as_doctor_script(path: Path) -> str:
    """A training script that runs `doctor`, which so meets the modules and variables that training would."""
    script, count = re.subn(r"(?m)^([^#\n]*\bclipmill) train\b", r"\1 doctor", read_script(path))
    if not count:
        raise InputError(f"{path} does not run `clipmill train`, so doctor cannot take its place. Leave out --script.")
    return script


def asks_for_gpus(script: str, options: Sequence[str]) -> bool:
    directives = re.findall(r"^#SBATCH.*", script, re.MULTILINE)
    return any(re.search(r"--gpus|--gres[= ].*gpu|\s-G", text) for text in (*directives, *options))


def fill_in(script: str, options: Sequence[str], variables: Mapping[str, str], arguments: Sequence[str]) -> str:
    """The script, with sbatch's options, variables and its arguments put in ahead of its first command."""
    lines = script.split("\n")
    if _asks_for_memory(lines, options):
        lines = [line for line in lines if line != _ALL_MEMORY]
    first_command = next(number for number, line in enumerate(lines) if line.strip()[:1] not in ("", "#"))
    filled = [
        "# Filled in by `clipmill submit`. Later options override earlier ones.",
        *map(_directive, options),
        *(f"export {name}={_quoted(value)}" for name, value in variables.items()),
        " ".join(["set --", *map(_quoted, arguments)]),
        "",
    ]
    return "\n".join([*lines[:first_command], *filled, *lines[first_command:]])


def submit(script: str, options: Sequence[str]) -> str:
    """Returns the job's id."""
    is_in_job = "SLURM_JOB_ID" in os.environ
    environment = {name: value for name, value in os.environ.items() if not (is_in_job and _INHERITED.fullmatch(name))}
    try:
        # The options go on the command line too, where SBATCH_* variables cannot override them.
        answer = subprocess.run(
            ["sbatch", "--parsable", *options], input=script.encode(), capture_output=True, env=environment
        )
    except FileNotFoundError:
        raise InputError("sbatch is not on PATH. Submit from a login node, or see the script with --dry-run.") from None
    remarks = answer.stderr.decode(errors="replace")
    if answer.returncode:
        kind = ClipmillError if re.search("timed out|Unable to contact", remarks) else InputError
        raise kind(f"sbatch refused the job:{listing(remarks.splitlines())}")
    sys.stderr.write(remarks)
    return answer.stdout.decode(errors="replace").strip().split("\n")[-1].partition(";")[0]


def seconds_of(limit: str) -> int | None:
    """A time limit in any of SLURM's forms; None if there is no limit."""
    if limit.lower() in ("infinite", "unlimited"):
        return None
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        raise InputError(f"--time {limit} is not a time limit. Give minutes, H:MM:SS or D-HH:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)) or None


def _asks_for_memory(lines: Sequence[str], options: Sequence[str]) -> bool:
    """In another way than the scripts do. sbatch refuses two ways at once, and a directive overrides its variables."""
    directives = [line for line in lines if line.startswith("#SBATCH") and line != _ALL_MEMORY]
    in_options = any(re.search(r"--mem(-per-[cg]pu)?[= ]", text) for text in (*directives, *options))
    return in_options or any(name.startswith("SBATCH_MEM_PER_") for name in os.environ)


def _directive(option: str) -> str:
    if not re.fullmatch(r"--[a-z][\w-]*(=.*)?", option) or not option.isprintable():
        raise InputError(f"{option!r} is not one option of sbatch's. Write each as in --sbatch=--qos=high.")
    name, equals, value = option.partition("=")
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def _quoted(word: str) -> str:
    """For bash, and on one line: sbatch refuses a script with some line endings in it."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
