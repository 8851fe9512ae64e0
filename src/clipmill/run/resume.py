"""Where a launch starts, and whether it may continue what it finds there."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from clipmill.checkpoint.contents import Checkpoint
from clipmill.checkpoint.discovery import ALONE, open_named, open_newest
from clipmill.checkpoint.foreign import foreign_checkpoints
from clipmill.checkpoint.open_clip_state import OpenClipState
from clipmill.checkpoint.store import BEST
from clipmill.config.course import Course
from clipmill.config.naflex import training_seq_lens
from clipmill.config.phases import FIXED_FOR_GOOD, FIXED_UNDER_LORA, MODEL_CHANGES, phase_configs
from clipmill.config.train_config import DEFINING_OPTIONS, TrainConfig
from clipmill.contracts import Json
from clipmill.data.order_options import with_stored_order
from clipmill.distributed import World
from clipmill.errors import InputError, listing
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import build_model
from clipmill.models.naflex import NAFLEX, without_naflex
from clipmill.models.weights import digest_of, weights_file
from clipmill.options.base import RawOptions, flag_of, names_where, resolved, validated
from clipmill.options.common import CommonOptions
from clipmill.options.model import ModelOptions
from clipmill.recipes.lookup import find_recipe
from clipmill.run.course import course_of
from clipmill.run.folder import RunFolder
from clipmill.run.parent import completed
from clipmill.run.takeover import EPOCH_OF_OPEN_CLIP, newest_of_theirs, open_theirs
from clipmill.storage.urls import Place, place_of
from clipmill.terminal import log

# With other values of these, the steps to come would not be this run's.
_FIXED = names_where(TrainConfig, "fixed")
# These are judged by what they lead to, so that data and models may move.
_JUDGED_BY_RESULT = (
    *("train_data", "data_root", "subset", "caption_table", "caption_table_key", "train_data_upsampling_factors"),
    *(name for name in ModelOptions.model_fields if name not in _FIXED),
)


@dataclass(frozen=True)
class Start:
    weights: str | None = None  # bare weights that this launch starts from
    origin: str | None = None  # the file that --resume last started this run from
    theirs: OpenClipState | None = None  # the rest of the checkpoint, if those weights are in one of open_clip's
    kept: Json = field(default_factory=dict)  # of open_clip's run, by every later checkpoint

    @property
    def step(self) -> int:
        return self.theirs.step if self.theirs else 0


def refuse_foreign_folder(config: TrainConfig, folder: RunFolder) -> None:
    """A run may start among another trainer's checkpoints only from one of them, and if it replaces none."""
    if not (found := _only_foreign_checkpoints(folder)):
        return
    starts_from_one = not {config.resume, config.pretrained}.isdisjoint(map(str, found))
    would_replace = any(path.name == BEST for path in found)
    if starts_from_one and not would_replace:
        return
    if config.resume != "latest" or not newest_of_theirs(config, found, ALONE):
        raise InputError(
            f"{folder.path} holds checkpoints that clipmill cannot resume, such as another trainer's:"
            f"{listing([path.name for path in found], 3)}\n"
            f"Give another --name. To start from their weights, add --pretrained {found[-1]}."
        )


def open_start(config: TrainConfig, folder: RunFolder, world: World) -> tuple[Start, Checkpoint | None]:
    """Every rank calls this. It changes nothing in the folder."""
    found = world.on_main(lambda: _only_foreign_checkpoints(folder))
    own = None if found else open_newest(folder.stores, world)
    if found and config.resume == "latest" and str(config.pretrained) not in map(str, found):
        theirs = resolved(newest_of_theirs(config, found, world))
        return Start(str(theirs.path), str(theirs.path), theirs), None
    if config.resume == "latest":
        return Start(origin=own.facts.origin if own else None), own
    path = place_of(config.resume)
    is_inside = folder.holds(path) and not (
        own and own.facts.origin == config.resume and EPOCH_OF_OPEN_CLIP in own.facts.data
    )
    # The same command again must not throw away what its first launch has done since.
    if own and own.facts.origin == config.resume and not (is_inside and _changed_settings(_of_phase(config, own), own)):
        log.info(f"this run has already started from {path}, and continues from its own checkpoint")
        return Start(origin=config.resume), own
    refusal = InputError(
        f"{folder.path} holds a run that did not start from {path}. "
        "Give another --name, or leave --resume out to continue that run."
    )
    if own and not is_inside:  # only a step back within the run may supersede its work
        raise refusal
    named = open_named(path, world)
    if named and named.can_resume:
        return Start(origin=config.resume), named
    if own:
        raise refusal
    if not named and (taken := open_theirs(config, path, world)):
        return Start(config.resume, config.resume, taken), None
    kind = "comes without its optimizer state" if named else "is not a clipmill checkpoint"
    log.info(f"note: {path} {kind}, so only its weights are used, from step 0.")
    if "lr" not in config.model_fields_set:
        log.warning(
            f"The learning rate (--lr {config.lr:g}) suits random weights. Set it, or pass {path} as "
            "--pretrained for a lower default."
        )
    return Start(weights=config.resume, origin=config.resume), None


def adopt_stored_options(config: TrainConfig, checkpoint: Checkpoint) -> TrainConfig:
    """Options that were left open keep the values that the first launch gave them."""
    stored = checkpoint.facts.config
    names = [name for name in ("global_batch_size", "read_run", "siglip") if getattr(config, name) is None]
    if not training_seq_lens(config) and len(stored.get("naflex_seq_lens") or ()) == 1:  # the model's own
        config = config.model_copy(update={"naflex_seq_lens": tuple(stored["naflex_seq_lens"])})
    return with_stored_order(config, stored).model_copy(update={name: stored[name] for name in names})


def check_same_run(
    config: TrainConfig,
    data: Json,
    architecture: Json,
    total_steps: int,
    checkpoint: Checkpoint,
) -> None:
    changed = _changed_settings(config, checkpoint)
    conflicts = _conflicts(config, _FIXED, changed, architecture, checkpoint)
    _refuse_conflicts([*conflicts, *describe_data_change(checkpoint.facts.data, data)], config, checkpoint)
    if changed and checkpoint.step >= total_steps:
        raise InputError(
            f"{checkpoint.path} has no steps left to take with the changed options:{listing(list(changed.values()))}\n"
            "Lengthen the run, or give a new --name for a new one."
        )
    if changed:
        log.warning(f"The run continues with changed options:{listing(list(changed.values()))}")


def check_continuation(config: TrainConfig, architecture: Json, checkpoint: Checkpoint) -> None:
    """`architecture` is the new run's at its parent's sizes, and with its parent's loss."""
    changed = _changed_settings(config, checkpoint)
    _refuse_conflicts(_conflicts(config, FIXED_FOR_GOOD, changed, architecture, checkpoint), config, checkpoint)
    for name in ("train_data", "train_data_upsampling_factors", "subset", "caption_table", *MODEL_CHANGES):
        if (before := checkpoint.facts.config.get(name)) != (now := config.model_dump(mode="json")[name]):
            changed[name] = f"{flag_of(name)} was {before}, and is now {now}"
    changes = f", with changed options:{listing(list(changed.values()), len(changed))}" if changed else "."
    log.info(f"this run continues {checkpoint.path}{changes}")
    for name in ("subset", "caption_table"):
        if checkpoint.facts.config.get(name) and not getattr(config, name):
            log.warning(f"This run has no {flag_of(name)}, and its parent had. If the data only moved, give it again.")


def check_same_start(config: TrainConfig, checkpoint: Checkpoint) -> None:
    """A published model may move, but another with the same architecture must not pass for it."""
    facts, names = checkpoint.facts, ("vision_model", "text_model") if config.vision_model else ("model",)
    moved = [name for name in names if facts.config.get(name) != getattr(config, name)]
    if moved and facts.start_digest and not (config.pretrained or facts.origin):
        built = build_start(with_model_changes(config, course_of(checkpoint).first_model), config.cache_dir)
        if built.weights and digest_of(built.model) != facts.start_digest:
            changes = [f"{flag_of(n)} was {facts.config.get(n)}, and now names other weights" for n in moved]
            _refuse_conflicts(changes, config, checkpoint)


def rebuild_start(config: TrainConfig, course: Course, cache_dir: str | None) -> tuple[BuiltModel, str]:
    """The starting weights at today's sizes, and their digest at the sizes of step 1."""
    built, at_first = build_start(config, cache_dir), with_model_changes(config, course.first_model)
    is_unchanged = all(getattr(at_first, name) == getattr(config, name) for name in MODEL_CHANGES)
    return built, digest_of((built if is_unchanged else build_start(at_first, cache_dir)).model)


def with_model_changes(config: TrainConfig, stored: RawOptions) -> TrainConfig:
    sizes = validated(CommonOptions, {name: stored.get(name) for name in MODEL_CHANGES}, {})
    return config.model_copy(update={name: getattr(sizes, name) for name in MODEL_CHANGES})


def build_start(config: CommonOptions, cache_dir: str | None) -> BuiltModel:
    """The model as it is before the first step."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)  # for any part that is new
        return build_model(config, siglip=bool(config.siglip), cache_dir=cache_dir)


def check_pretrained(path: str | None, built: BuiltModel) -> None:
    """Compare the model with what its starting weights say of theirs. A checkpoint of ours is also verified."""
    if path and os.path.exists(path) and (stored := _description_beside(path)):
        before, now = (
            {**without_naflex(preprocess), "size": None, "quick_gelu": bool(architecture.get("quick_gelu"))}
            for architecture, preprocess in (
                (stored["model_cfg"], built.preprocess | stored.get("preprocess_cfg", {})),
                (built.architecture, built.preprocess),
            )
        )
        if differences := list(_differences(before, now, "")):
            cure = "Pass --force-quick-gelu or the --image flags to match"
            log.warning(f"The weights in {path} were trained with other settings. {cure}:{listing(differences)}")
        if NAFLEX in stored.get("preprocess_cfg", {}) and NAFLEX not in built.preprocess:
            log.warning(f"The weights in {path} were trained at each image's aspect ratio. Pass --use-naflex to match.")


def check_same_preprocessing(preprocess: Json, config: TrainConfig, checkpoint: Checkpoint) -> None:
    """The size is part of the architecture, which has been compared."""
    preprocess = without_naflex(preprocess)
    before = without_naflex(checkpoint.facts.model["preprocess_cfg"]) | {"size": preprocess["size"]}
    _refuse_conflicts(list(_differences(before, preprocess, "the images' ")), config, checkpoint)


def describe_data_change(before: Json, now: Json) -> list[str]:
    if before["fingerprint"] != now["fingerprint"]:
        then, today = (f"{d['samples']:,} samples in {d['shards']:,} shards" for d in (before, now))
        return [f"the data was {then}, and is now {'as many with other content or order' if then == today else today}"]
    if before["weighting"] != now["weighting"]:
        return [f"the data's [size, upsampling factor] were {before['weighting']}, and are now {now['weighting']}"]
    earlier, later = before.get("joined", {}), now.get("joined", {})
    return [f"{flag} had other contents" for flag in earlier | later if earlier.get(flag) != later.get(flag)]


def _only_foreign_checkpoints(folder: RunFolder) -> list[Place]:
    """Nothing once a run of ours has saved there. Those of a mirror come last, since open_clip resumes from there."""
    if any(store.steps() for store in folder.stores):
        return []
    return [path for store in folder.stores for path in foreign_checkpoints(store)]


def _description_beside(path: str) -> Json | None:
    if (settings := Path(path, "open_clip_config.json")).is_file():
        with suppress(ValueError):
            described = json.loads(settings.read_bytes())
            return described if "model_cfg" in described else None
    try:
        file = Path(weights_file(path))
    except InputError:  # a tag, beside a folder of that name
        return None
    checkpoint = open_named(file, ALONE, to_resume=False)
    return checkpoint.facts.model if checkpoint else None


def _of_phase(config: TrainConfig, checkpoint: Checkpoint) -> TrainConfig:
    """The options that are now given for the checkpoint's phase."""
    course = course_of(checkpoint)
    config = completed(config, course.parent)
    return phase_configs(config, find_recipe(config).options)[: course.number_at(checkpoint.step) + 1][-1]


def _conflicts(
    config: TrainConfig, fixed: list[str], changed: dict[str, str], architecture: Json, checkpoint: Checkpoint
) -> list[str]:
    """This takes them out of `changed`."""
    facts, fixed = checkpoint.facts, [*fixed, *FIXED_UNDER_LORA] if config.lora_rank else fixed
    conflicts = [changed.pop(name) for name in fixed if name in changed]
    for name in ("pretrained", "tokenizer") if config.pretrained else ("tokenizer",):
        before, now = facts.config.get(name), getattr(config, name)
        if os.path.basename(before or "") != os.path.basename(now or ""):
            conflicts.append(f"{flag_of(name)} was {before}, and is now {now}")
    return [*conflicts, *_differences(facts.model["model_cfg"], architecture, "the model's ")]


def _changed_settings(config: TrainConfig, checkpoint: Checkpoint) -> dict[str, str]:
    before = {"views": None, **checkpoint.facts.config}  # release 0.1.0 had no views
    now = adopt_stored_options(config, checkpoint).model_dump(mode="json")
    if config.max_steps or config.total_samples:
        now["epochs"] = before["epochs"]  # it has no effect
    return {
        name: "the phases differ" if name == "phases" else f"{flag_of(name)} was {before[name]}, and is now {now[name]}"
        for name in (*DEFINING_OPTIONS, *(config.model_extra or ()))
        if name not in _JUDGED_BY_RESULT and before.get(name, now[name]) != now[name]
    }


def _refuse_conflicts(conflicts: list[str], config: TrainConfig, checkpoint: Checkpoint) -> None:
    if not conflicts:
        return
    is_own = RunFolder.of(config).holds(checkpoint.path)
    if config.continue_from and not is_own:
        raise InputError(
            f"Cannot continue {checkpoint.path}, since these may not change during a "
            f"run:{listing(conflicts)}\nUndo that, or pass this file as --pretrained to keep only its weights."
        )
    where = "under another --name" if is_own else "in place of --resume"
    raise InputError(
        f"Cannot resume {checkpoint.path}, which belongs to a different run:{listing(conflicts)}\nUndo that, or "
        f"pass this file as --continue-from, {where}, to continue with other data, sizes or a new loss. "
        "--pretrained would keep only its weights."
    )


def _differences(before: Json, now: Json, prefix: str) -> Iterator[str]:
    for key in sorted(before.keys() | now.keys()):
        old, new = before.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{prefix}{key}.")
        elif old != new and not key.startswith("tiktoken_"):  # those paths are the checkpoint's own
            yield f"{prefix}{key} was {old}, and is now {new}"
