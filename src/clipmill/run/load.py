"""A model for use, from a run folder, a checkpoint or anything that `--model` takes."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import open_clip
import torch

from clipmill.checkpoint.contents import EMA_WEIGHTS, Checkpoint
from clipmill.checkpoint.discovery import ALONE, is_checkpoint_folder, open_named, open_newest
from clipmill.config.train_config import TrainConfig
from clipmill.distributed import World
from clipmill.embeddings.store import StoredModel
from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import build_model, is_from_transformers, rebuild_model
from clipmill.models.weights import digest_of, load_weights
from clipmill.models.wise_ft import set_to_blend
from clipmill.options.base import changed_among, flag_of, refuse_changed
from clipmill.options.model import SIZE_OPTIONS, ModelOptions
from clipmill.recipes.lookup import model_kinds
from clipmill.run.course import course_of
from clipmill.run.folder import RunFolder
from clipmill.run.resume import check_pretrained, rebuild_start
from clipmill.storage.urls import Place, is_url, place_of
from clipmill.terminal import log


@dataclass(frozen=True)
class OpenedModel:
    built: BuiltModel
    checkpoint: Checkpoint | None  # None for a model that is not a run's
    options: ModelOptions
    cache_dir: str | None
    weights_key: str

    def blend(self, alpha: float) -> None:
        """Set the model's weights to `alpha` of the trained ones, and the rest from the starting ones (WiSE-FT)."""
        if self.checkpoint is None:
            raise InputError(
                "--alpha interpolates between a run's trained weights and its starting weights, and "
                f"{self.options.model} is not a run."
            )
        if not self.built.is_dual_encoder:
            raise InputError(f"--alpha does not apply to a {self.built.kind}, which starts from partly random weights.")
        trained = self.checkpoint.contents[self.weights_key]
        set_to_blend(self.built.model, trained if alpha == 1 else self._starting_weights, trained, alpha)

    @property
    def recipe_weights(self) -> dict[str, torch.Tensor]:
        return self.checkpoint.recipe_weights(self.weights_key) if self.checkpoint else {}

    @property
    def own_alpha(self) -> float:
        """The blend that the run's evaluations scored."""
        alpha = self.checkpoint.facts.config.get("alpha") if self.checkpoint else None
        return 1 if alpha is None else alpha

    def describe(self) -> StoredModel:
        """What a store keeps, to find this model again and to tell it from others."""
        built = self.built
        given = self.options.model_dump(mode="json", include=set(ModelOptions.model_fields), exclude_defaults=True)
        given["model"] = str(self.checkpoint.path) if self.checkpoint else self.options.model
        facts = json.dumps([digest_of(built.model), built.preprocess, _activations(built.model)], sort_keys=True)
        digest = hashlib.sha256(facts.encode()).hexdigest()[:32]
        return StoredModel(digest=digest, options=given, ema=self.weights_key == EMA_WEIGHTS)

    def mention_alpha(self) -> None:
        if self.own_alpha != 1:
            log.info(f"note: these are the weights as trained. The run's own figures need --alpha {self.own_alpha:g}.")

    @cached_property
    def _starting_weights(self) -> dict[str, torch.Tensor]:
        assert self.checkpoint
        facts, moved = self.checkpoint.facts, self.options.pretrained
        config = TrainConfig.model_validate(facts.config)
        if moved and is_from_transformers(facts.model["model_cfg"]):  # the folder that described it may be gone
            built = rebuild_model(facts.model, self.checkpoint.contents[self.weights_key], moved)
            load_weights(built.model, moved)
            digest = digest_of(built.model)
        else:
            resumed = config.resume if config.resume != "latest" else facts.origin
            is_a_step_back = resumed and RunFolder.of(config).holds(place_of(resumed))
            start = moved or config.pretrained or (None if is_a_step_back else resumed)
            config = config.model_copy(update={"pretrained": start})
            built, digest = rebuild_start(config, course_of(self.checkpoint), self.cache_dir)
        if built.weights is None:
            raise InputError(
                f"{self.checkpoint.path} started from random weights, so --alpha has no pretrained weights to "
                "interpolate with."
            )
        if facts.start_digest not in (None, digest):
            raise InputError(
                f"{built.weights} no longer has the weights that {self.checkpoint.path} started from. "
                "Give their file with --pretrained."
            )
        return built.model.state_dict()


def open_model(
    options: ModelOptions,
    cache_dir: str | None = None,
    world: World = ALONE,
    *,
    ema: bool = False,
    blends: bool = False,
    allowed: Sequence[str] = (),
) -> OpenedModel:
    """If the caller `blends`, `--pretrained` beside a run says where its starting weights are now."""
    path, key = place_of(os.path.expanduser(options.model)), EMA_WEIGHTS if ema else "state_dict"
    for kind in model_kinds().values():
        if isinstance(path, Path) and (path / kind.export.marker).is_file() and not ema:
            _refuse_model_options(options, path, {"model"})
            return OpenedModel(kind.rebuild(*kind.read_export(path), str(path), allowed), None, options, cache_dir, key)
    if isinstance(path, Path) and (path / "open_clip_config.json").is_file():
        options = options.model_copy(update={"model": f"local-dir:{path}"})
    elif isinstance(path, Path) and any((path / name).is_file() for name in ("config.json", "modules.json")):
        options = options.model_copy(update={"model": f"hf:{path}"})
    elif isinstance(path, Path) and (path / "image.onnx").is_file():
        raise InputError(f"{path} is an ONNX export, for onnxruntime. Give the run folder or the model it came from.")
    elif is_url(path) or path.exists() or _looks_like_a_path(options.model):
        _refuse_model_options(options, path, {"model", "pretrained"} if blends else {"model", *SIZE_OPTIONS})
        checkpoint = _find_checkpoint(path, world)
        if key not in checkpoint.contents:
            raise InputError(f"{checkpoint.path} has no EMA weights. A run keeps them only with --ema-decay.")
        return OpenedModel(_rebuild(checkpoint, key, allowed, options), checkpoint, options, cache_dir, key)
    if ema:
        raise InputError(f"{options.model} is not a run, so it has no EMA weights.")
    built = build_model(options, cache_dir=cache_dir)
    check_pretrained(options.pretrained, built)
    if built.weights is None:
        log.warning(f"{options.model} has random weights. Pass --pretrained, or give a run folder or a checkpoint.")
    return OpenedModel(built, None, options, cache_dir, key)


def _activations(model: torch.nn.Module) -> list[str]:
    """The same weights give other features with and without QuickGELU."""
    return sorted({name for module in model.modules() if "GELU" in (name := type(module).__name__)})


def _rebuild(checkpoint: Checkpoint, key: str, allowed: Sequence[str], options: ModelOptions) -> BuiltModel:
    description, weights, origin = checkpoint.facts.model, checkpoint.contents[key], str(checkpoint.path)
    for kind in model_kinds().values():
        if kind.describes(description["model_cfg"]):
            refuse_changed(options, SIZE_OPTIONS, f"does not apply to {origin}, which keeps the sizes of its run.")
            return kind.rebuild(description, weights, origin, allowed)
    return rebuild_model(description, weights, origin, options if changed_among(options, SIZE_OPTIONS) else None)


def _refuse_model_options(options: ModelOptions, path: Place, but: set[str]) -> None:
    if given := sorted(options.model_fields_set & ModelOptions.model_fields.keys() - but):
        reason = " with --alpha" if given[0] in SIZE_OPTIONS and "pretrained" in but else ""
        raise InputError(f"{flag_of(given[0])} does not apply to {path}{reason}: a checkpoint describes its own model.")


def _looks_like_a_path(name: str) -> bool:
    is_model = ":" in name or name.replace("/", "-") in open_clip.list_models()
    return not is_model and ("/" in name or name.endswith(".pt"))


def _find_checkpoint(path: Place, world: World) -> Checkpoint:
    if path.is_dir() and not is_checkpoint_folder(path):
        stores = RunFolder(path.parent if path.name == "checkpoints" else path).stores
        if newest := open_newest(stores, world, to_resume=False):
            return newest
        raise InputError(f"{path} has no checkpoints. Give a run folder: <output-dir>/<name>.")
    if checkpoint := open_named(path, world, to_resume=False):
        return checkpoint
    raise InputError(
        f"{path} is truncated, or not a clipmill checkpoint. For a file of weights alone, name the model and "
        "pass --pretrained."
    )
