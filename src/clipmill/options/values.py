"""Types of option values, which accept what people type on a command line or in YAML."""

import ast
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from types import UnionType
from typing import Annotated, Union, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.fields import FieldInfo

from clipmill.options import paths
from clipmill.options.import_paths import is_import_path
from clipmill.storage.urls import Url


@dataclass(frozen=True)
class Absolute:
    """Marks a type whose values hold paths, which a run stores in absolute form."""

    convert: Callable[[str], str]


def absolute_marker(field: FieldInfo) -> Absolute | None:
    """Of the field's type, or of a member of its union."""
    marks = [*field.metadata, *(mark for member in get_args(field.annotation) for mark in get_args(member))]
    return next((mark for mark in marks if isinstance(mark, Absolute)), None)


def bare_type(annotation: object) -> object:
    """Strip `| None` and `Annotated`."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def _whole_number(value: object) -> object:
    """Let `12.8e6` be a count."""
    if isinstance(value, str):
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if number.is_finite() and number.adjusted() < 19 and number == number.to_integral_value():
            return int(number)
    return value


def _path_as_text(value: object) -> object:
    if isinstance(value, Url):
        return str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _joined_sources(value: object) -> object:
    if isinstance(value, list | tuple):
        return "::".join(str(part) for part in value)
    return _path_as_text(value)


def as_sequence(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _comma_separated(value: object) -> object:
    parts = (part.strip() for item in as_sequence(value) for part in str(item).split(","))
    return [part for part in parts if part not in ("", "none")]


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def as_mapping(value: object) -> object:
    if isinstance(value, str | list | tuple):
        words = [word if isinstance(word, str) else "" for word in as_sequence(value) if word]
        if not all("=" in word for word in words):
            raise ValueError("give KEY=VALUE pairs, quoting any that hold spaces: 'scale=(0.4, 1.0)'")
        value = dict(word.split("=", 1) for word in words)
    return {str(key).replace("-", "_"): each for key, each in value.items()} if isinstance(value, dict) else value


def _key_value_pairs(value: object) -> object:
    """Read open_clip's `scale=(0.4,1) use_timm=True`, as words or as a mapping."""
    pairs = as_mapping(value)
    return {k: _literal(v) if isinstance(v, str) else v for k, v in pairs.items()} if isinstance(pairs, dict) else pairs


def _as_text(value: object) -> object:
    """As a file of options gives it back. The code that takes a parameter decides its type."""
    if isinstance(value, dict):
        return {str(key): _as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    if not isinstance(value, str | int | float | os.PathLike | None):
        raise ValueError(f"give numbers, texts, lists or mappings, not a {type(value).__name__}")
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _import_path(text: str) -> str:
    if not is_import_path(text):
        raise ValueError("write an import path as package.module:name or file.py:name")
    return text


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole_number)]
PositiveCount = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_whole_number)]
Amount = Annotated[float, Field(ge=0)]
PositiveAmount = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
ProperShare = Annotated[float, Field(ge=0, lt=1)]
Decay = Annotated[float, Field(gt=0, le=1)]
Location = Annotated[str, BeforeValidator(_path_as_text)]
Joined = Annotated[str, BeforeValidator(_joined_sources)]
ImportPath = Annotated[str, AfterValidator(_import_path), Absolute(paths.absolute_code)]
NameOrImportPath = Annotated[str, Absolute(paths.absolute_code)]
FilePath = Annotated[Location, Absolute(paths.absolute)]
Sources = Annotated[Joined, Absolute(paths.absolute_sources)]
TagOrFile = Annotated[Location, Absolute(paths.absolute_weights)]
ModelName = Annotated[Location, Absolute(paths.absolute_model)]
EncoderName = Annotated[Location, Absolute(paths.absolute_encoder)]
Parameters = Annotated[dict[str, object], BeforeValidator(lambda value: _as_text(as_mapping(value)))]

ONE_OR_MORE = BeforeValidator(as_sequence)
COMMA_SEPARATED = BeforeValidator(_comma_separated)
KEY_VALUE_PAIRS = BeforeValidator(_key_value_pairs)
Texts = Annotated[tuple[str, ...], ONE_OR_MORE]
FilePaths = Annotated[tuple[Location, ...], ONE_OR_MORE, Absolute(paths.absolute)]
PositiveAmounts = Annotated[tuple[PositiveAmount, ...], ONE_OR_MORE]
