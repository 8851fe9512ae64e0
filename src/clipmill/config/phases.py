"""The options of each phase of a run, and those that a continued run takes over from its parent."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from clipmill.config.course import Parent
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import plain_phases, resolve
from clipmill.config.train_config import DEFINING_OPTIONS, TrainConfig
from clipmill.errors import InputError
from clipmill.options import paths
from clipmill.options.base import Options, RawOptions, flag_of, names_where
from clipmill.options.execution import LaunchOptions
from clipmill.options.import_paths import DATASET, is_import_path
from clipmill.options.model import SIZE_OPTIONS, ModelOptions
from clipmill.options.naflex import NaFlexOptions
from clipmill.options.per_source import PER_SOURCE, value_by_source
from clipmill.options.values import absolute_marker

# These shape the model, and may still change on the way.
MODEL_CHANGES = (*SIZE_OPTIONS, "force_patch_dropout", "siglip")
# A first launch chooses those that are left open.
CHOSEN = ("global_batch_size", "read_run", "data_order", "lanes", "shuffle_block")
_MAY_CHANGE = (
    *(*MODEL_CHANGES, *CHOSEN, *NaFlexOptions.model_fields),
    *("seed", "views", "image_key", "text_key", "json_text_key"),
)
FIXED_FOR_GOOD = [name for name in names_where(TrainConfig, "fixed") if name not in _MAY_CHANGE]
# These decide where the adapters are.
FIXED_UNDER_LORA = ("unfreeze_blocks", *(name for name in DEFINING_OPTIONS if name.startswith("lock_")))
LENGTHS = ("epochs", "max_steps", "total_samples")
# A phase that gives one of these has a learning rate schedule of its own.
_SCHEDULE_SHAPE = (
    *("lr_scheduler", "warmup", "warmup_ratio", "skip_scheduler"),
    *("epochs_cooldown", "cooldown_steps", "lr_cooldown_end", "lr_cooldown_power"),
)
_OF_ONE_LAUNCH = (
    *("output_dir", "name", "resume", "continue_from", "remote_sync", "remote_sync_frequency", "scale"),
    *("device", "dist_backend", "no_set_device_rank", "rank_timeout", *LaunchOptions.model_fields),
)
_OF_THE_WHOLE_RUN = {
    *(*_OF_ONE_LAUNCH, *FIXED_FOR_GOOD, *ModelOptions.model_fields.keys() - MODEL_CHANGES),
    *("phases", "recipe_like", "split_key", "export", "best_metric", "deterministic"),
    *("report_to", "report_to_wandb", "report_to_tb", "wandb_project_name", "wandb_notes"),
}
_WEIGHTS = "train_data_upsampling_factors"


def phase_configs(config: TrainConfig, recipe_options: type[Options] | None = None) -> list[TrainConfig]:
    """From a run's resolved options. Without `phases:`, those are its one phase's."""
    configs, below = [], _given(config) | {"phases": None}
    for number, phase in enumerate(config.phases):
        with in_phase(config, number):
            _check(phase, config)
            if number and asks_for_no_warmup(config, number):
                phase = phase | {"warmup": 0}  # the run's warmup belongs to its first steps
            own = resolve(_stacked(below, "", phase), recipe_options)
            configs.append(own.model_copy(update={"phases": config.phases}))
    return configs or [config]


def has_own_schedule(config: TrainConfig, number: int) -> bool:
    return bool(config.phases) and not config.phases[number].keys().isdisjoint(_SCHEDULE_SHAPE)


def asks_for_no_warmup(config: TrainConfig, number: int) -> bool:
    return has_own_schedule(config, number) and config.phases[number].keys().isdisjoint(("warmup", "warmup_ratio"))


@contextmanager
def in_phase(config: TrainConfig, number: int) -> Iterator[None]:
    """Errors name the phase, if there are any."""
    try:
        yield
    except InputError as error:
        if not config.phases:
            raise
        raise InputError(f"In phase {number + 1}: {error}") from None


def inheritance(typed: TrainConfig, of_phase: RawOptions, of_run: RawOptions, number: int) -> tuple[RawOptions, bool]:
    """The options that a parent in its phase `number` hands down, and whether the new run shares its phases.

    It does if it has the same ones so far, or if it gives no phases and no length.
    """
    so_far = list(of_run.get("phases") or ())[: number + 1]
    if typed.phases:
        shares_phases = bool(so_far) and list(plain_phases(typed)[: number + 1]) == so_far
    else:
        shares_phases = bool(so_far) and typed.model_fields_set.isdisjoint(LENGTHS)
    return (of_run, True) if shares_phases else ({**of_phase, "phases": []}, False)


def with_inherited_options(typed: TrainConfig, parent: Parent) -> TrainConfig:
    given = _given(typed)
    left_out = {*_OF_ONE_LAUNCH, "description", *CHOSEN[1:]}
    if given.get("model") and paths.absolute(typed.model) == parent.options.get("pretrained"):
        left_out.add("pretrained")  # --model names a run, as it did for the parent
    below = {name: value for name, value in parent.options.items() if name not in left_out}
    if below.get("max_steps") or below.get("total_samples"):
        below.pop("epochs", None)
    below["phases"] = [{name: v for name, v in phase.items() if name not in given} for phase in below.get("phases", ())]
    for layer in (below, *([] if typed.phases else below["phases"])):
        refuse_code({name: value for name, value in layer.items() if name not in given}, parent.checkpoint)
    return _stacked(below, parent.checkpoint, given)


def _given(config: TrainConfig) -> dict[str, object]:
    given = config.model_dump(include=config.model_fields_set)
    if config.max_steps or config.total_samples:
        given.pop("epochs", None)
    return given


def _check(phase: RawOptions, config: TrainConfig) -> None:
    fixed = {*_OF_THE_WHOLE_RUN, *(FIXED_UNDER_LORA if config.lora_rank else ())}
    if misplaced := sorted(phase.keys() & fixed):
        raise InputError(f"{misplaced[0]} applies to the whole run. Move it out of `phases:`.")
    if "epochs" in phase or not (phase.get("max_steps") or phase.get("total_samples")):
        raise InputError("give the phase's own length, as max_steps or total_samples.")


def _stacked(below: RawOptions, origin: str, above: RawOptions) -> TrainConfig:
    """What `below` says of its sources stays with those sources, where `above` names others."""
    names = str(above.get("train_data") or "").split("::")
    if not above.get("train_data") or not below.get("train_data") or above["train_data"] == below["train_data"]:
        return merge_layers((origin, below), ("", above))
    changes: dict[str, object] = {"train_num_samples": None}
    for name in (*PER_SOURCE, _WEIGHTS):
        if (value := below.get(name)) and (name in ("subset", "caption_table", _WEIGHTS) or "::" in value):
            own = [value_by_source(below, name).get(source, "1" if name == _WEIGHTS else "") for source in names]
            is_shared = len(set(own)) == 1
            changes[name] = (None if name == _WEIGHTS else own[0] or None) if is_shared else "::".join(own)
    if DATASET not in above["train_data"]:
        changes["train_data_args"] = None
    return merge_layers((origin, {**below, **changes}), ("", above))


def refuse_code(options: RawOptions, origin: str) -> None:
    """A checkpoint may be somebody else's, and only the user may name code or a command."""
    for name, value in options.items():
        field = TrainConfig.model_fields.get(name)
        if not (isinstance(value, str) and field and (marker := absolute_marker(field))):
            continue
        takes_code = marker.convert in (paths.absolute_code, paths.absolute_encoder)
        has_command = any(part.strip().startswith((DATASET, "pipe:")) for part in value.split("::"))
        if has_command or (takes_code and is_import_path(value)):
            raise InputError(
                f"The {flag_of(name)} of {origin} runs code, so it is not inherited. If you trust it, pass "
                f"{flag_of(name)} {shlex.quote(value)}"
            )
