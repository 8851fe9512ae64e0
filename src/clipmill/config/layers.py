"""Merging layers of options, lowest first, into one checked `TrainConfig`."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError, did_you_mean
from clipmill.options import open_clip_compat
from clipmill.options.base import flag_of
from clipmill.options.common import Augmentation
from clipmill.terminal import log

# Options that say one thing in different units: a layer that gives one overrides all of them below it.
_ALTERNATIVES = (
    {"epochs", "max_steps", "total_samples"},
    {"epochs_cooldown", "cooldown_steps"},
    {"warmup", "warmup_ratio"},
    {"global_batch_size", "groups_per_batch"},
)


def merge_layers(*layers: tuple[str, Mapping[str, Any]]) -> TrainConfig:
    """Each layer is the name of its origin, for errors, and its options."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, options in layers:
        layer = _recognise_all(options, origin)
        for alternatives in _ALTERNATIVES:
            if any(layer.get(name) is not None for name in alternatives):
                values = {name: value for name, value in values.items() if name not in alternatives}
        if layer.get("items_per_group") and values.get("groups_per_batch"):
            values.pop("global_batch_size", None)  # it is their product
        if layer.get("epochs") and (layer.get("max_steps") or layer.get("total_samples")):
            log.info("note: --epochs has no effect beside --max-steps or --total-samples.")
        values |= layer
        origins |= dict.fromkeys(layer, origin)
    try:
        return TrainConfig(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        raise InputError(_explain(error, origins)) from None


def _recognise_all(options: Mapping[str, Any], origin: str) -> dict[str, Any]:
    layer = dict(filter(None, (_recognise(key, value, origin) for key, value in options.items())))
    for alias, name in open_clip_compat.ALIASES.items():
        if (value := layer.pop(alias, None)) is not None:
            if layer.get(name) is None:
                layer[name] = value
            elif layer[name] != value:
                log.warning(f"{flag_of(alias)} has no effect beside {flag_of(name)}, which means the same.")
    return layer


def _recognise(key: Any, value: Any, origin: str) -> tuple[str, Any] | None:
    name = str(key).strip().lstrip("-").replace("-", "_")
    if name in TrainConfig.model_fields or name in open_clip_compat.ALIASES:
        return name, value
    negated = TrainConfig.model_fields.get(name.removeprefix("no_"))
    if negated and negated.annotation in (bool, bool | None):
        try:
            return name.removeprefix("no_"), not TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise InputError(f"{flag_of(name)}{_within(origin)} must be true or false.") from None
    if note := open_clip_compat.note_for_needless(name, value):
        log.info(f"note: {note}")
        return None
    open_clip_compat.refuse_if_missing(name)
    raise InputError(f"{key}{_within(origin)} is not an option.{did_you_mean(name, TrainConfig.model_fields)}")


def _within(origin: str) -> str:
    return f" (in {origin})" if origin else ""


def _explain(error: ValidationError, origins: Mapping[str, str]) -> str:
    lines: dict[str, str] = {}
    for problem in error.errors():
        name, *inner = map(str, problem["loc"])
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "extra_forbidden":
            message = f"there is no key {inner[0]}.{did_you_mean(inner[0], Augmentation.model_fields)}"
        elif isinstance(problem["input"], str | int | float):
            message = f"{str(problem['input'])[:80]!r} is wrong: {message}."
        key = f" {inner[0]}" if name == "aug_cfg" and inner else ""
        lines.setdefault(name, f"{flag_of(name)}{key}{_within(origins[name])}: {message}")
    return "\n".join(lines.values())
