"""Options that each source of a mixture may have its own value of: joined by `::`, or as a list in YAML."""

import os
from collections.abc import Mapping
from typing import Annotated, TypeVar

from pydantic import AfterValidator

from clipmill.errors import InputError, did_you_mean
from clipmill.options.base import Options, RawOptions, flag_of

Group = TypeVar("Group", bound=Options)

PER_SOURCE = ("subset", "caption_table", "image_key", "text_key", "json_text_key", "data_order")
_WEIGHTS = "train_data_upsampling_factors"
SOURCE_KEYS = ("data", "weight", *PER_SOURCE)


def _known_orders(text: str) -> str:
    if not set(text.split("::")) <= {"indexed", "lanes", "legacy", ""}:
        raise ValueError("give indexed or lanes")
    return text


DataOrder = Annotated[str, AfterValidator(_known_orders)]


def with_sources_joined(values: Mapping[str, object]) -> Mapping[str, object]:
    """Turn a list of mappings under `train_data` into flat options. An option beside the list is the default."""
    listed = values.get("train_data")
    listed = [listed] if isinstance(listed, Mapping) else listed
    if not isinstance(listed, list | tuple) or not any(isinstance(each, Mapping) for each in listed):
        return values
    sources = [_checked(each if isinstance(each, Mapping) else {"data": each}) for each in listed]
    joined = {"train_data": "::".join(source["data"] for source in sources)}
    for key, name in {"weight": _WEIGHTS, **dict(zip(PER_SOURCE, PER_SOURCE, strict=True))}.items():
        if any(key in source for source in sources):
            beside = _text(values.get(name)) or ("1" if key == "weight" else "")
            if "::" in beside or isinstance(values.get(name), list | tuple):
                raise ValueError(f"{flag_of(name)} is given for each source twice. Keep only `{key}` in the list.")
            joined[name] = "::".join(source.get(key, beside) for source in sources)
    return {**values, **joined}


def options_by_source(options: Group) -> list[Group]:
    """For each source of `train_data`, the options with only its own values. An empty one means the default."""
    count = len((getattr(options, "train_data", None) or "").split("::"))
    changes: list[dict[str, object]] = [{} for _ in range(count)]
    for name in PER_SOURCE:
        if "::" in (value := getattr(options, name) or ""):
            if len(own := value.split("::")) != count:
                raise InputError(
                    f"{flag_of(name)} {value} has {len(own)} parts, and --train-data has {count} source(s). "
                    "Give one value for all, or one for each, which may be empty."
                )
            for change, text in zip(changes, own, strict=True):
                change[name] = text.strip() or type(options).model_fields[name].default
    return [options.model_copy(update=change) for change in changes]


def value_by_source(options: RawOptions, name: str) -> dict[str, str]:
    """From a run's stored options."""
    sources, values = options["train_data"].split("::"), (options[name] or "").split("::")
    return dict(zip(sources, values * len(sources), strict=False))


def _checked(source: Mapping[object, object]) -> dict[str, str]:
    named = {str(key).replace("-", "_"): _text(value) for key, value in source.items()}
    for key, text in named.items():
        if key not in SOURCE_KEYS:
            hint = did_you_mean(key, SOURCE_KEYS)
            raise ValueError(f"A source of train_data has no `{key}`.{hint} It takes {', '.join(SOURCE_KEYS)}.")
        if "::" in text:
            raise ValueError(f"`{key}: {text}` is for one source. Give each source its own item of the list.")
    if not named.get("data"):
        raise ValueError("Each source of train_data needs `data`, with its path.")
    return named


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ";".join(map(_text, value))
    return "" if value is None else os.fspath(value) if isinstance(value, os.PathLike) else str(value)
