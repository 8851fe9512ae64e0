"""Checking the arguments of the public functions, with the errors that the command line gives."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, ParamSpec, Protocol, TypeVar, runtime_checkable

from pydantic import ConfigDict, PlainValidator, create_model

from clipmill.config.layers import refuse_unknown
from clipmill.options.base import Options, validated
from clipmill.options.values import ONE_OR_MORE
from clipmill.storage.urls import Url
from clipmill.terminal import show_logs

P = ParamSpec("P")
R = TypeVar("R")


def path_text(path: object) -> str:
    if not isinstance(path, str | os.PathLike | Url):
        raise ValueError(f"give a path, not a value of type {type(path).__name__}")
    return str(path) if isinstance(path, Url) else os.fsdecode(path)


@runtime_checkable
class Indexable(Protocol):
    """A pandas DataFrame, a Hugging Face Dataset, a torch Dataset or a list."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> object: ...


# Inside a checked function a path is always a `str`.
PathName = Annotated[str | os.PathLike[str] | Url, PlainValidator(path_text)]
Data = PathName | Indexable
Names = Annotated[Sequence[str], ONE_OR_MORE]


class _Arguments(Options):
    model_config = ConfigDict(arbitrary_types_allowed=True)


def public_function(options: Collection[str] = ()) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Check a function's arguments against its annotations, and show the log. `options` are for its `**options`."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def checked(*given: P.args, **named: P.kwargs) -> R:
            show_logs()
            own = _parameters(function)
            values: dict[str, Any] = dict(named)
            if "num_workers" in own and "num_workers" not in values and "workers" in values:
                values["num_workers"] = values.pop("workers")  # as on the command line
            refuse_unknown(values, [*own, *options], {})
            others = {name: values.pop(name) for name in list(values) if name not in own}
            arguments = checked_arguments(function, inspect.signature(function).bind(*given, **values).arguments)
            call: Callable[..., R] = function
            return call(**arguments, **others)

        return checked

    return decorate


def checked_arguments(function: Callable[..., object], values: Mapping[str, object]) -> dict[str, Any]:
    """All of its named arguments. One that is missing or None has its default."""
    return dict(validated(_options_of(inspect.unwrap(function)), values, {}))


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    declared = inspect.signature(function).parameters
    return {name: each for name, each in declared.items() if each.kind is not each.VAR_KEYWORD}


@functools.cache
def _options_of(function: Callable[..., object]) -> type[Options]:
    """A quoted annotation names a type that is slow to import, and is not checked."""
    fields: dict[str, Any] = {
        name: (
            object if isinstance(each.annotation, str) else each.annotation,
            ... if each.default is each.empty else each.default,
        )
        for name, each in _parameters(function).items()
    }
    return create_model(function.__name__, __base__=_Arguments, **fields)
