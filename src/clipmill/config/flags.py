"""Command-line flags, generated from the options. Only what was typed ends up in the namespace."""

import argparse
import copy
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from clipmill.config.train_config import RECIPE_OPTIONS, TrainConfig
from clipmill.options import open_clip_compat
from clipmill.options.base import Options, RawOptions, flag_of
from clipmill.options.common import DEFINING_GROUPS, OTHER_GROUPS, CommonOptions
from clipmill.options.data import Augmentation
from clipmill.options.values import bare_type

_PREFIX = "option:"
_Section = argparse._ActionsContainer  # a parser, or a group of its arguments


def add_train_flags(parser: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    """The recipes' own flags are accepted too, but `show_recipe_flags` must bring them into the help."""
    for group in (*DEFINING_GROUPS, *OTHER_GROUPS):
        section = parser if hidden else parser.add_argument_group(group.__doc__)
        for name in group.model_fields:
            if name != "phases":  # which only a file can spell
                _add_flag(section, name, TrainConfig.model_fields[name], hidden)
    for name in TrainConfig.model_fields.keys() - CommonOptions.model_fields:
        _add_flag(parser, name, TrainConfig.model_fields[name], hidden=True)
    foreign = sorted({name for group in RECIPE_OPTIONS.values() for name in group.foreign_flags})
    for name in (*open_clip_compat.ALIASES, *open_clip_compat.NEEDLESS_VALUES, *foreign):
        _add_hidden(parser, name, name)
    for name in open_clip_compat.NEEDLESS_SWITCHES:
        _add_hidden(parser, name, name, action="store_true")


def show_recipe_flags(parser: argparse.ArgumentParser, recipe: str, group: type[Options]) -> None:
    section = parser.add_argument_group(f"Options of --recipe {recipe}", conflict_handler="resolve")
    for name in group.own_options() if issubclass(group, CommonOptions) else group.model_fields:
        _add_flag(section, name, group.model_fields[name], hidden=False)


def preselect(parser: argparse.ArgumentParser, name: str, value: object) -> None:
    """As if it had been typed."""
    parser.set_defaults(**{_PREFIX + name: value})


def add_flags(parser: argparse.ArgumentParser, *names: str) -> None:
    """Give another command some of `train`'s flags."""
    for name in names:
        _add_flag(parser, name, TrainConfig.model_fields[name], hidden=False)


def add_flag(parser: argparse.ArgumentParser, name: str, description: str) -> None:
    """Likewise, for a flag whose meaning or default differs there."""
    field = copy.copy(TrainConfig.model_fields[name])
    field.description, field.default = description, None
    _add_flag(parser, name, field, hidden=False)


def typed_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key.removeprefix(_PREFIX): value for key, value in vars(arguments).items() if key.startswith(_PREFIX)}


def _add_hidden(section: _Section, flag_name: str, name: str, action: str = "store") -> None:
    hidden = argparse.SUPPRESS
    section.add_argument(flag_of(flag_name), action=action, dest=_PREFIX + name, default=hidden, help=hidden)


def _add_flag(section: _Section, name: str, field: FieldInfo, hidden: bool) -> None:
    kind = bare_type(field.annotation)
    description = field.description or ""
    settings: RawOptions
    if kind is bool:
        settings = {"action": "store_true"}
        _add_hidden(section, f"no_{name}", name, action="store_false")
        if field.default is True:
            description += f" (on; {flag_of('no_' + name)} turns it off)"
    elif kind is Augmentation or get_origin(kind) is dict:
        settings = {"nargs": "*", "action": "extend", "metavar": "KEY=VALUE"}
    elif get_origin(kind) in (tuple, list):
        settings = {"nargs": "+", "action": "extend", "metavar": _metavar(bare_type(get_args(kind)[0]))}
        if isinstance(field.default, tuple) and field.default:
            description += f" (default: {' '.join(map(str, field.default))})"
    else:
        settings = {"metavar": "R" if name in ("recipe", "recipe_like") else _metavar(kind)}
        if not field.is_required() and field.default not in (None, ""):
            description += f" (default: {field.default})"
    shown = argparse.SUPPRESS if hidden else description.strip().replace("%", "%%")
    section.add_argument(flag_of(name), dest=_PREFIX + name, default=argparse.SUPPRESS, help=shown, **settings)


def _metavar(kind: object) -> str:
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    if kind is int:
        return "N"
    return "X" if kind is float else "TEXT"
