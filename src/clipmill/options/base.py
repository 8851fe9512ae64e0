"""What every group of options is made of."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from clipmill.errors import InputError, did_you_mean

T = TypeVar("T")
Group = TypeVar("Group", bound="Options")
# Options as people wrote them or as a file stores them: not yet checked.
RawOptions = Mapping[str, Any]
Defaults = dict[str, object]


class NoEffect(NamedTuple):
    """Options that a run does not use, whether or not they were given."""

    names: Sequence[str]
    reason: str  # follows "has no effect"


class Options(BaseModel):
    """A group of options. Each field is a flag and a YAML key, and its description is the flag's help."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def recipe_defaults(cls, config: Self) -> Defaults:
        """For a recipe's options: new defaults for any option that was not given. It may raise `InputError`."""
        return {}


def option(default: object, description: str, *, fixed: bool = False, defines_run: bool = True, **limits: Any) -> Any:
    """A run does not resume with another value of a `fixed` option.

    A recipe's option `defines_run` unless it only affects evaluation; the default run name follows those that do.
    """
    traits: dict[str, JsonValue] = {"fixed": fixed, "defines_run": defines_run}
    return Field(default=default, description=description, json_schema_extra=traits, **limits)


def parameters(description: str) -> Any:
    """For what an import path names."""
    return Field(default_factory=dict, description=description)


def names_where(group: type[Options], trait: str, value: bool = True) -> list[str]:
    """The options that were declared with this value of an argument of `option`."""
    traits = {name: field.json_schema_extra for name, field in group.model_fields.items()}
    return [name for name, own in traits.items() if isinstance(own, dict) and own.get(trait) == value]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def changed_among(config: Options, names: Iterable[str], group: type[Options] | None = None) -> list[str]:
    """Those that are not at their defaults. A run's `config.yaml` gives every option, so presence says nothing."""
    fields = (group or type(config)).model_fields
    return [name for name in names if getattr(config, name) != fields[name].get_default(call_default_factory=True)]


def refuse_changed(config: Options, names: Iterable[str], reason: str) -> None:
    """`reason` follows the flag of the first that is not at its default."""
    if changed := changed_among(config, names):
        raise InputError(f"{flag_of(changed[0])} {reason}")


def resolved(value: T | None) -> T:
    """For an option that is no longer open, once a run's options are resolved."""
    assert value is not None, "the options are not resolved"
    return value


def validated(group: type[Group], values: RawOptions, origins: Mapping[str, str]) -> Group:
    """`origins` name the file that each value came from, for errors."""
    try:
        return group(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        lines: dict[str, str] = {}
        for problem in error.errors():
            name, *inner = map(str, problem["loc"] or [""])
            message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            kind = group.model_fields[name].annotation if name in group.model_fields else None
            keys = kind.model_fields if isinstance(kind, type) and issubclass(kind, BaseModel) else {}
            if problem["type"] == "extra_forbidden" and inner:
                message = f"there is no key {inner[0]}.{did_you_mean(inner[0], keys)}"
            elif isinstance(problem["input"], str | int | float):
                message = f"{str(problem['input'])[:80]!r} is wrong: {message}."
            key = f" {inner[0]}" if keys and inner else ""
            lines.setdefault(name, f"{flag_of(name)}{key}{within(origins.get(name))}: {message}" if name else message)
        raise InputError("\n".join(lines.values())) from None


def within(origin: str | None) -> str:
    return f" (in {origin})" if origin else ""


def require_together(config: Options, needs: Mapping[str, str]) -> None:
    """Each option that is given needs the one that it maps to."""
    for name, needed in needs.items():
        if getattr(config, name) and not getattr(config, needed):
            raise InputError(f"{flag_of(name)} has no effect without {flag_of(needed)}. Add that, or remove it.")
