"""Filling in the options whose defaults depend on other options."""

import hashlib
import json
import re
import shlex
from pathlib import Path

from clipmill.config.defaults import with_job_defaults
from clipmill.config.layers import merge_layers
from clipmill.config.naflex import resolve_naflex
from clipmill.config.scales import available_scales, with_scale
from clipmill.config.train_config import DEFINING_OPTIONS, RECIPE_OPTIONS, TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import Options, RawOptions, changed_among, flag_of, require_together
from clipmill.options.common import CommonOptions
from clipmill.options.derived import upsampling_factors
from clipmill.options.optimization import DEFAULT_BATCH_SIZE, TIMM
from clipmill.options.paths import absolute
from clipmill.options.values import absolute_marker
from clipmill.storage.urls import is_url, is_within, place_of


def resolve(config: TrainConfig, recipe_options: type[Options] | None = None) -> TrainConfig:
    """Fill in the preset and the defaults, check the options, make paths absolute, and choose the name.

    `recipe_options` matter only for an imported recipe. A built-in class applies by way of `--recipe-like`.
    """
    imported = None if recipe_options in RECIPE_OPTIONS.values() else recipe_options
    config = with_job_defaults(with_scale(config), imported)
    if config.phases:  # `phase_configs` checks each
        config = config.model_copy(update={"phases": plain_phases(config)})
    else:
        _check(config)
        config = config.model_copy(update=resolve_naflex(config))
    is_vit = "vit" in config.model.lower()  # as typed, since open_clip goes by that
    config = with_absolute_paths(config)
    loggers = [*config.report_to]
    if config.report_to_wandb:
        loggers.append("wandb")
    if config.report_to_tb:
        loggers.append("tensorboard")
    changes: dict[str, object] = {
        "name": config.name or _default_name(config, imported),
        "report_to": tuple(dict.fromkeys(loggers)),
        "report_to_wandb": False,
        "report_to_tb": False,
    }
    if not config.opt.startswith(TIMM):  # those have defaults of their own
        changes["beta2"] = (0.98 if is_vit else 0.999) if config.beta2 is None else config.beta2
        changes["eps"] = config.eps or (1e-6 if is_vit else 1e-8)
    if config.delete_previous_checkpoint and config.keep_checkpoints is None:
        changes["keep_checkpoints"] = 2
    return config.model_copy(update=changes)


def with_name(config: TrainConfig) -> TrainConfig:
    """For a run that continues another. Its folder must be known before its parent's options are."""
    config = _with_given_paths_absolute(config)
    defining = config.model_fields_set & {*DEFINING_OPTIONS, *(config.model_extra or ()), "batch_size", "accum_freq"}
    given = config.model_dump(mode="json", include={*defining, "continue_from"}) | {"phases": plain_phases(config)}
    parent = re.split(r"/checkpoints(?:/|$)", config.continue_from or "")[0].rstrip("/")
    return config.model_copy(
        update={"name": config.name or _hashed_name(parent, given), "output_dir": absolute(config.output_dir)}
    )


def plain_phases(config: TrainConfig) -> tuple[dict[str, object], ...]:
    """With our names, checked values and absolute paths, however they were written."""
    plain = []
    for number, phase in enumerate(config.phases, start=1):
        own = _with_given_paths_absolute(merge_layers(("", {"recipe": config.recipe}), (f"phase {number}", phase)))
        given = own.model_fields_set if "recipe" in phase else own.model_fields_set - {"recipe"}
        unset = [name.replace("-", "_") for name, value in phase.items() if value is None]
        plain.append(dict.fromkeys(unset) | own.model_dump(mode="json", include=given))
    return tuple(plain)


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    paths: dict[str, object] = {}
    for name, field in TrainConfig.model_fields.items():
        if (marker := absolute_marker(field)) and (value := getattr(config, name)):
            paths[name] = tuple(map(marker.convert, value)) if isinstance(value, tuple) else marker.convert(value)
    if config.scale and config.scale not in available_scales():
        paths["scale"] = absolute(config.scale)
    if config.resume != "latest":
        paths["resume"] = absolute(config.resume)
    return config.model_copy(update=paths)


def _with_given_paths_absolute(config: TrainConfig) -> TrainConfig:
    """What was not given still counts as not given."""
    converted = with_absolute_paths(config)
    return config.model_copy(update={name: getattr(converted, name) for name in config.model_fields_set})


def _check(config: CommonOptions) -> None:
    if not config.train_data:
        if sets := changed_among(config, ("val_data", "zeroshot_data", "imagenet_val", "imagenet_v2")):
            flag = flag_of(sets[0]) if sets[0].startswith("imagenet") else "--data"
            command = f"clipmill eval MODEL {flag} {shlex.quote(getattr(config, sets[0]))}"
            raise InputError(f"Give --train-data to train. To evaluate only, run `{command}`.")
        raise InputError("Give --train-data (or --data-dir): tar shards, a table, or a folder of images.")
    upsampling_factors(config)
    require_together(config, {"split_key": "val_fraction"})
    if config.val_fraction and config.val_data:
        raise InputError("Give --val-fraction or --val-data, not both.")
    for first, second in (("max_steps", "total_samples"), ("epochs_cooldown", "cooldown_steps")):
        if getattr(config, first) is not None and getattr(config, second) is not None:
            raise InputError(f"Give {flag_of(first)} or {flag_of(second)}, not both.")
    if config.lr_scheduler == "const-cooldown" and config.epochs_cooldown is None and config.cooldown_steps is None:
        raise InputError("--lr-scheduler const-cooldown needs --epochs-cooldown or --cooldown-steps.")
    fields = config.json_text_key.split(";") if config.json_text_key else []
    if len(config.json_text_key_probs or ()) > len(fields):
        raise InputError("--json-text-key-probs has more numbers than --json-text-key has fields.")
    _check_optimizer(config)
    if config.remote_sync and is_url(config.output_dir):
        raise InputError("--remote-sync mirrors a local run, and --output-dir is in a bucket already. Give only one.")


def _check_optimizer(config: CommonOptions) -> None:
    if config.opt == "muon" and config.opt_kwargs:
        raise InputError("--opt muon takes no --opt-kwargs. Remove them, or pass --opt timm/muon.")
    if config.opt.startswith(TIMM) and config.beta2 is None and changed_among(config, ["beta1"]):
        raise InputError(f"--opt {config.opt} takes --beta1 only together with --beta2. Give both.")
    for key, flag in (("lr", "--lr"), ("weight_decay", "--wd"), ("fallback_list", "--opt-fallback-list")):
        if key in config.opt_kwargs:
            raise InputError(f"--opt-kwargs {key} would have no effect. Pass {flag} instead.")
    if config.fsdp and config.fsdp_offload_cpu and (config.ema_decay or config.opt == "muon"):
        raise InputError("--fsdp-offload-cpu cannot be combined with --ema-decay or --opt muon. Remove one of them.")


def _default_name(config: TrainConfig, imported: type[Options] | None) -> str:
    if config.scale:
        return f"{Path(config.scale).stem}_scale"
    # Options at their defaults stay out of the hash, so that options added later do not rename a run.
    defining = config.model_dump(mode="json", include=set(DEFINING_OPTIONS), exclude_defaults=True)
    if imported:
        added = imported.model_fields.keys() & (config.model_extra or {})
        defining |= config.model_dump(mode="json", include=set(changed_among(config, added, imported)))
    if config.global_batch_size is None:
        defining["rank_batch_size"] = (config.batch_size or DEFAULT_BATCH_SIZE) * config.accum_freq
    name = _hashed_name(config.model, defining)
    if config.resume == "latest" or is_within(place_of(config.resume), place_of(config.output_dir) / name):
        return name
    return _hashed_name(config.model, defining | {"resume": config.resume})


def _hashed_name(subject: str, options: RawOptions) -> str:
    label = re.sub(r"[^\w.-]+", "-", re.split(r"[/:]", subject)[-1]).strip(".-") or "run"
    return f"{label}-{hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:8]}"
