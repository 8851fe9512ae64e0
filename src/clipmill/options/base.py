"""What every group of options is made of."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from clipmill.errors import InputError

# Options as people wrote them or as a file stores them: not yet checked.
RawOptions = Mapping[str, Any]
Defaults = dict[str, object]


class Options(BaseModel):
    """A group of options. Each field is a flag and a YAML key, and its description is the flag's help."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def recipe_defaults(cls, config: Any) -> Defaults:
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


def changed_among(config: Options, names: Iterable[str]) -> list[str]:
    """Those that are not at their defaults. A run's `config.yaml` gives every option, so presence says nothing."""
    defaults = {name: type(config).model_fields[name].get_default(call_default_factory=True) for name in names}
    return [name for name, default in defaults.items() if getattr(config, name) != default]


def refuse_changed(config: Options, names: Iterable[str], reason: str) -> None:
    """`reason` follows the flag of the first that is not at its default."""
    if changed := changed_among(config, names):
        raise InputError(f"{flag_of(changed[0])} {reason}")
