"""Code from outside the package, named by an import path such as `my_package.decoders:Decoder` or `parts.py:Decoder`.

Importing runs that code. So a path is imported only if the user gave it, and never because a stored file holds it.
"""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from clipmill.errors import ClipmillError, InputError, did_you_mean, first_line

DATASET = "python:"  # before an import path, where data is named
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_PATH = re.compile(rf"(?:.+\.py|{_DOTTED}):{_DOTTED}")
_WORDS = {"true": True, "false": False, "null": None}


def is_import_path(text: str) -> bool:
    return _PATH.fullmatch(text) is not None


def with_absolute_file(path: str) -> str:
    place, _, name = path.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(place))}:{name}" if place.endswith(".py") else path


def permitted(stored: str, allowed: Sequence[str], origin: str) -> str:
    """What to import for a path that `origin` holds: always one of the user's own. Its code may have moved since."""
    same_name = [path for path in allowed if path.rpartition(":")[2] == stored.rpartition(":")[2]]
    if stored in allowed or same_name:
        return stored if stored in allowed else same_name[0]
    raise InputError(
        f"{origin} needs {stored}, and importing that runs its code. If you trust both, pass --allow-import {stored}"
    )


def import_object(path: str, flag: str) -> Any:
    if not is_import_path(path):
        raise InputError(f"{flag} {path} is not an import path. Write package.module:name or file.py:name.")
    place, _, name = path.rpartition(":")
    with outside_code(f"{flag} {path}"):
        found: Any = _import_file(place, flag) if place.endswith(".py") else _import_module(place, flag)
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{flag} {path}: there is no {part} in {place}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    return found


def create(factory: Any, given: Sequence[Any], parameters: Mapping[str, Any], flag: str, name: str) -> Any:
    """Call a class or function with what clipmill gives it, and with the user's parameters in their declared types."""
    if not callable(factory):
        raise InputError(f"{flag} {name} must be a class or a function, not a {type(factory).__name__}.")
    signature = _signature(factory)
    declared = list(signature.parameters.values())
    named = {p.name: p for p in declared[len(given) :] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    values = {}
    for key, text in parameters.items():
        if key not in named and not any(p.kind is p.VAR_KEYWORD for p in declared):
            known = f"It takes {', '.join(named)}." if named else "It takes none."
            raise InputError(f"{flag}-args: {name} has no parameter {key}.{did_you_mean(key, named)} {known}")
        try:
            values[key] = _typed(text, named[key].annotation if key in named else Any)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "it should")
            raise InputError(f"{flag}-args {key}: {str(text)[:80]!r} is wrong: {reason}.") from None
    try:
        signature.bind(*given, **values)
    except TypeError as error:
        first = "".join(f" Its first argument will be a {type(each).__name__}." for each in given)
        raise InputError(f"{flag} {name} cannot be called: {error}. Check {flag}-args.{first}") from None
    with outside_code(f"{flag} {name}"):
        return factory(*given, **values)


@contextmanager
def outside_code(what: str) -> Iterator[None]:
    """Shorten its errors to their kind, their gist and the last line of it that ran. What it prints is no result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (ClipmillError, MemoryError):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
        own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
        where = "" if isinstance(error, SyntaxError) else f" ({own[-1].filename}, line {own[-1].lineno})"
        raise InputError(f"{what} failed with {type(error).__name__}: {first_line(error)}{where}") from None


def _import_module(name: str, flag: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # `python -m clipmill` looks there, and `clipmill` is the same program
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"{flag}: there is no module {name}. Install it, or name its file: file.py:name.") from None


def _import_file(file: str, flag: str) -> ModuleType:
    file = os.path.abspath(os.path.expanduser(file))
    name = f"clipmill_outside_{hashlib.sha256(os.fsencode(file)).hexdigest()[:16]}"
    if name not in sys.modules:
        if not os.path.isfile(file):
            raise InputError(f"{flag}: there is no file {file}.")
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # first, as dataclasses look their module up
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _signature(factory: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(factory, eval_str=True)
    except NameError:  # an annotation that only a type checker can see
        return inspect.signature(factory)
    except ValueError:  # compiled code need not say what it takes
        return inspect.signature(lambda *given, **parameters: None)


def _typed(text: Any, annotation: Any) -> Any:
    if annotation in (Any, inspect.Parameter.empty) or isinstance(annotation, str):
        return guessed(text)
    try:
        adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # a dataclass or a model has settings of its own
        adapter = TypeAdapter(annotation)
    try:
        return adapter.validate_python(text)
    except ValidationError:
        return adapter.validate_python(guessed(text))


def guessed(text: Any) -> Any:
    if isinstance(text, list):
        return list(map(guessed, text))
    if isinstance(text, dict):
        return {key: guessed(each) for key, each in text.items()}
    try:
        return _WORDS[text] if text in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
