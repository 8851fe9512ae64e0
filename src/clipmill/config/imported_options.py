"""The options that a recipe from outside adds to the built-in ones."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from clipmill.config.layers import refuse_unknown, switch_value
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.options import open_clip_compat
from clipmill.options.base import Options, flag_of, validated
from clipmill.options.common import CommonOptions
from clipmill.options.values import as_mapping, as_sequence, bare_type

_OF_THE_COMMAND = ("help", "config", "print_config", "dry_run", "world_size", "json")


def check_names(recipe: str, group: type[Options]) -> None:
    """It may share a name with another recipe's option, but one that every run reads would change the run."""
    taken = {*CommonOptions.model_fields, *_OF_THE_COMMAND, *open_clip_compat.ALIASES}
    taken |= {*open_clip_compat.NEEDLESS_SWITCHES, *open_clip_compat.NEEDLESS_VALUES}
    for name, field in _own_fields(group).items():
        theirs = TrainConfig.model_fields.get(name)
        if name in taken or (theirs and bare_type(theirs.annotation) is not bare_type(field.annotation)):
            raise InputError(
                f"--recipe {recipe} has an option {name}, but {flag_of(name)} is taken. Rename it. "
                "To give a built-in option another default, define `recipe_defaults` in the options class."
            )


def with_imported_options(config: TrainConfig, group: type[Options] | None) -> TrainConfig:
    """Checked, converted to their types, and with their defaults."""
    fields = _own_fields(group) if group else {}
    given = config.model_dump(include=config.model_fields_set & fields.keys())
    for name, value in (config.model_extra or {}).items():
        if name.startswith("no_") and name not in fields and name.removeprefix("no_") in fields:
            given[name.removeprefix("no_")] = not switch_value(name, value, "")
        else:
            refuse_unknown([name], [*fields, *TrainConfig.model_fields], {})
    if group is None:
        return config
    check_names(config.recipe, group)
    own = validated(group, {name: _as_typed(name, value, fields[name]) for name, value in given.items()}, {})
    values = {name: getattr(own, name) for name in fields}
    built_in = config.model_dump(include=config.model_fields_set & TrainConfig.model_fields.keys())
    return TrainConfig(**built_in).model_copy(
        update={name: value.absolute() if isinstance(value, Path) else value for name, value in values.items()}
    )


def _own_fields(group: type[Options]) -> dict[str, FieldInfo]:
    names = group.own_options() if issubclass(group, CommonOptions) else group.model_fields
    return {name: group.model_fields[name] for name in names}


def _as_typed(name: str, value: object, field: FieldInfo) -> object:
    """From the text of a flag or a YAML file, where pydantic would not convert it."""
    kind = bare_type(field.annotation)
    if get_origin(kind) is Literal:
        return next((choice for choice in get_args(kind) if str(choice) == str(value)), value)
    if get_origin(kind) in (list, tuple):
        return as_sequence(value)
    try:
        return as_mapping(value) if get_origin(kind) is dict else value
    except ValueError as error:
        raise InputError(f"{flag_of(name)}: {error}.") from None
