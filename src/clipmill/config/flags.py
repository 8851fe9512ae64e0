"""Command-line flags, generated from the schema. Only what was typed ends up in the namespace."""

import argparse
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from clipmill.config.train_config import OPTION_GROUPS, TrainConfig
from clipmill.options import open_clip_compat
from clipmill.options.base import flag_of
from clipmill.options.common import Augmentation

_PREFIX = "option:"


def add_train_flags(parser: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    for group in OPTION_GROUPS:
        section = parser if hidden else parser.add_argument_group(group.__doc__)
        for name in group.model_fields:
            _add_flag(section, name, TrainConfig.model_fields[name], hidden)
    for alias in open_clip_compat.ALIASES:
        _add_hidden(parser, alias, alias)
    for name in open_clip_compat.NEEDLESS_SWITCHES:
        _add_hidden(parser, name, name, action="store_true")
    for name in open_clip_compat.NEEDLESS_VALUES:
        _add_hidden(parser, name, name)


def add_flags(parser: argparse.ArgumentParser, *names: str) -> None:
    """Give another command some of `train`'s flags."""
    for name in names:
        _add_flag(parser, name, TrainConfig.model_fields[name], hidden=False)


def typed_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key.removeprefix(_PREFIX): value for key, value in vars(arguments).items() if key.startswith(_PREFIX)}


def _add_hidden(section: Any, flag_name: str, name: str, **settings: Any) -> None:
    section.add_argument(
        flag_of(flag_name), dest=_PREFIX + name, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **settings
    )


def _add_flag(section: Any, name: str, field: FieldInfo, hidden: bool) -> None:
    kind = _bare_type(field.annotation)
    description = field.description or ""
    settings: dict[str, Any]
    if kind is bool:
        settings = {"action": "store_true"}
        _add_hidden(section, f"no_{name}", name, action="store_false")
        if field.default:
            description += f" (on; {flag_of('no_' + name)} turns it off)"
    elif kind is Augmentation or get_origin(kind) is dict:
        settings = {"nargs": "*", "action": "extend", "metavar": "KEY=VALUE"}
    elif get_origin(kind) is tuple:
        settings = {"nargs": "+", "action": "extend", "metavar": _metavar(_bare_type(get_args(kind)[0]))}
    else:
        settings = {"metavar": _metavar(kind)}
        if field.default not in (None, ""):
            description += f" (default: {field.default})"
    shown = argparse.SUPPRESS if hidden else description
    section.add_argument(flag_of(name), dest=_PREFIX + name, default=argparse.SUPPRESS, help=shown, **settings)


def _bare_type(annotation: Any) -> Any:
    """Strip `| None` and `Annotated`."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def _metavar(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "{" + ",".join(get_args(kind)) + "}"
    return {int: "N", float: "X"}.get(kind, "TEXT")
