"""Merging layers of options, lowest first, into one checked `TrainConfig`."""

from collections.abc import Collection, Iterable, Mapping

from pydantic import TypeAdapter, ValidationError

from clipmill.config.train_config import RECIPE_OPTIONS, TrainConfig
from clipmill.errors import InputError, did_you_mean
from clipmill.options import open_clip_compat
from clipmill.options.base import RawOptions, flag_of, validated, within
from clipmill.options.import_paths import is_import_path
from clipmill.terminal import log

# Options that say one thing in different units: a layer that gives one overrides all of them below it.
ALTERNATIVES = (
    {"epochs", "max_steps", "total_samples"},
    {"epochs_cooldown", "cooldown_steps"},
    {"warmup", "warmup_ratio"},
)


def merge_layers(*layers: tuple[str, RawOptions]) -> TrainConfig:
    """Each layer is the name of its origin, for errors, and its options."""
    values: dict[str, object] = {}
    origins: dict[str, str] = {}
    for origin, options in layers:
        layer = _recognise_all(options, origin)
        replaced = {name for group in RECIPE_OPTIONS.values() for name in group.superseded(layer, values)}
        for alternatives in ALTERNATIVES:
            if any(layer.get(name) is not None for name in alternatives):
                replaced |= alternatives
        if layer.get("epochs") and (layer.get("max_steps") or layer.get("total_samples")):
            log.info("note: --epochs has no effect with --max-steps or --total-samples.")
        values = {name: value for name, value in values.items() if name not in replaced} | layer
        origins |= dict.fromkeys(layer, origin)
    if not is_import_path(str(values.get("recipe"))):  # otherwise `resolve` checks them, once it is imported
        refuse_unknown(values, TrainConfig.model_fields, origins)
    return validated(TrainConfig, values, origins)


def refuse_unknown(names: Iterable[str], known: Collection[str], origins: Mapping[str, str]) -> None:
    for name in names:
        if name not in known:
            open_clip_compat.refuse_if_missing(name)
            raise InputError(f"{name}{within(origins.get(name))} is not an option.{did_you_mean(name, known)}")


def switch_value(name: str, value: object, origin: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise InputError(f"{flag_of(name)}{within(origin)} must be true or false.") from None


def _recognise_all(options: RawOptions, origin: str) -> dict[str, object]:
    options = {str(key).strip().lstrip("-").replace("-", "_"): value for key, value in options.items()}
    for group in RECIPE_OPTIONS.values():
        options = group.translated(options)
    options = open_clip_compat.with_synthetic_data(options)
    layer = dict(filter(None, (_recognise(name, value, origin) for name, value in options.items())))
    for alias, name in open_clip_compat.ALIASES.items():
        if (value := layer.pop(alias, None)) is not None:
            if layer.get(name) is None:
                layer[name] = value
            elif layer[name] != value:
                log.warning(f"{flag_of(alias)} has no effect with {flag_of(name)}, which means the same.")
    return layer


def _recognise(name: str, value: object, origin: str) -> tuple[str, object] | None:
    """Under our name for it. None for a flag that is not needed here."""
    negated = TrainConfig.model_fields.get(name.removeprefix("no_"))
    if name not in TrainConfig.model_fields and negated and negated.annotation in (bool, bool | None):
        return name.removeprefix("no_"), not switch_value(name, value, origin)
    if note := open_clip_compat.note_for_needless(name, value):
        log.info(f"note: {note}")
        return None
    return name, value
