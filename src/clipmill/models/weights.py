"""Loading files of weights, whoever wrote them, without running their pickles."""

import contextlib
import json
import os
import pickle
import re
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import torch
import xxhash
from safetensors import safe_open
from timm.models import eva

from clipmill.contracts import Json
from clipmill.errors import ClipmillError, InputError, first_line, listing
from clipmill.models.resize import Change, judge_saved_text, refuse_other_shapes, resize_weights
from clipmill.storage.files import entries_of, on_disk
from clipmill.storage.urls import place_of
from clipmill.towers.transformers_towers import TransformersModel

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
# In order of preference: a run's, then the usual names of open_clip and transformers.
_USUAL_FILES = (
    *("checkpoints/step_latest.pt", "step_latest.pt"),  # where the next two are open_clip's, and older
    *("checkpoints/epoch_latest.pt", "epoch_latest.pt"),
    *("open_clip_model.safetensors", "open_clip_pytorch_model.bin", "model.safetensors", "pytorch_model.bin"),
)


def weights_file(path: str) -> str:
    """The path itself, or the weights in it if it is a run folder or a folder of weights."""
    folder = place_of(path)
    if folder.is_file() or not folder.is_dir():
        return path
    for name in (*_USUAL_FILES, "weights.pt"):
        if (folder / name).is_file():
            return str(folder / name)
    homes = [home for home in (folder, folder / "checkpoints") if home.is_dir()]
    files = sorted(
        str(home / each.name) for home in homes for each in entries_of(home) if each.name.endswith(_SUFFIXES)
    )
    if len(files) == 1:
        return files[0]
    if not files:
        raise InputError(f"There is no file of weights in {path}. Give a run folder, an export, or the file itself.")
    cure = f"Pass --model hf:{path}" if (folder / "config.json").is_file() else "Name one"
    raise InputError(f"{path} has several files of weights. {cure}:{listing(files, 5)}")


def load_weights(model: torch.nn.Module, path: str, change: Change | None = None) -> None:
    """At the model's sizes. open_clip's models go through open_clip, which converts other programs' layouts."""
    try:
        with tempfile.TemporaryDirectory() as scratch, on_disk(path) as local:
            _refuse_torchscript(local, path)
            _refuse_other_library(model, str(local), path)
            file = _fitted(model, str(local), path, change or Change(), Path(scratch))
            if isinstance(model, TransformersModel):
                unmatched = model.load_state_dict(open_clip.factory.load_state_dict(file), strict=False)
            else:
                with _numpy_numbers():
                    unmatched = open_clip.load_checkpoint(model, file, strict=False)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is not a file of plain tensors, and other pickles can run code. Save its state_dict alone."
        ) from None
    except (MemoryError, ClipmillError):
        raise
    except Exception as error:  # a foreign file fails in whichever reader or converter meets it first
        details = [line.strip() for line in str(error).splitlines()[1:]] or [first_line(error)]
        raise InputError(f"{path} does not load into this model. Check it and --model:{listing(details, 2)}") from None
    if unmatched and any(unmatched):
        names = [f"missing: {name}" for name in unmatched.missing_keys]
        names += [f"not in the model: {name}" for name in unmatched.unexpected_keys]
        cure = "Pass --siglip" if unmatched.unexpected_keys == ["logit_bias"] else "Check --model and the --force flags"
        raise InputError(f"The weights in {path} are another model's. {cure}:{listing(names, 3)}")


def fitted_weights(
    model: torch.nn.Module, stored: dict[str, torch.Tensor], origin: str, change: Change
) -> dict[str, torch.Tensor]:
    """Under the model's names, and at its sizes. Raises `InputError` for any that cannot be resized."""
    weights = {plain_name(name): tensor for name, tensor in stored.items()}
    if isinstance(model, open_clip.CustomTextCLIP | open_clip.CoCa):
        weights = open_clip.model.convert_to_custom_text_state_dict(weights)
    if "visual.pos_embed" in weights and isinstance(trunk := dict(model.named_modules()).get("visual.trunk"), eva.Eva):
        image = {f"visual.trunk.{name}": each for name, each in eva.checkpoint_filter_fn(weights, trunk).items()}
        weights = image | {name: each for name, each in weights.items() if not name.startswith("visual.")}  # EVA's own
    resized = resize_weights(model, weights, change)
    refuse_other_shapes(model, resized, origin)
    judge_saved_text(model, weights, change)
    return resized


def read_tensors(path: str) -> dict[str, torch.Tensor]:
    """Under their plain names. Nothing for a file that does not read: `load_weights` says why."""
    with on_disk(path) as local, contextlib.suppress(Exception):
        return {plain_name(name): tensor for name, tensor in _stored_tensors(str(local)).items()}
    return {}


def load_plain(path: str) -> Json:
    with _numpy_numbers():
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def digest_of(model: torch.nn.Module) -> str:
    """Tells whether weights are the same ones."""
    digest = xxhash.xxh3_128()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _numpy_numbers() -> contextlib.AbstractContextManager[None]:
    """The checkpoints of open_clip 2 hold their learning rate as one. Only its bytes are read."""

    def number(dtype: np.dtype[np.float64], data: bytes) -> float:
        return np.frombuffer(data, dtype).item()

    names = [(number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return torch.serialization.safe_globals([*names, np.dtype, np.dtypes.Float64DType])


def _refuse_torchscript(local: Path, path: str) -> None:
    if not zipfile.is_zipfile(local):
        return
    with zipfile.ZipFile(local) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise InputError(
                f"{path} is a TorchScript program, as OpenAI's CLIP files are, and loading one can run code. "
                "Pass --pretrained openai with a -quickgelu model, such as --model ViT-B-32-quickgelu. "
                "Or, if you trust the file, save the tensors of `torch.jit.load(FILE).state_dict()` alone."
            )


def _refuse_other_library(model: torch.nn.Module, local: str, path: str) -> None:
    if local.endswith((".npz", ".npy")):
        return
    if local.endswith(".safetensors"):
        with safe_open(local, "pt") as file:
            names = file.keys()
    else:
        names = _stored_tensors(local)
    towers = {plain_name(name).partition(".")[0] for name in names}
    own = {name for name, _ in model.named_children()}
    if "vision_model" in towers and "visual" in own:
        cure = f"Pass --model hf:{os.path.dirname(path) or '.'}, the folder with their config.json, and no --pretrained"
        raise InputError(f"The weights in {path} are in transformers' format, and --model is open_clip's. {cure}.")
    if "visual" in towers and "vision_model" in own:
        cure = "Give --model their architecture's open_clip name, or local-dir:DIR"
        raise InputError(f"The weights in {path} are in open_clip's format, and --model is transformers'. {cure}.")


def _fitted(model: torch.nn.Module, local: str, path: str, change: Change, scratch: Path) -> str:
    """The file itself, or a copy that is resized, and lacks the prefixes that DDP and torch.compile give to names."""
    if local.endswith((".npz", ".npy")):
        if change.kept_text_positions:
            raise InputError(f"--keep-text-positions does not apply to {path}. Export the model first, as it is.")
        return local
    stored = _stored_tensors(local)
    change = replace(change, saved_image_size=change.saved_image_size or _saved_image_size(local))
    resized = fitted_weights(model, stored, path, change)
    if all(tensor is stored.get(name) for name, tensor in resized.items()):
        return local
    torch.save(resized, scratch / "weights.pt")
    return str(scratch / "weights.pt")


def _saved_image_size(path: str) -> list[int] | None:
    """Our checkpoints and open_clip's folders state it."""
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        if not path.endswith(".safetensors") and "run" in (stored := load_plain(path)):
            return list(stored["run"]["model"]["preprocess_cfg"]["size"])
        settings = json.loads(Path(path).with_name("open_clip_config.json").read_bytes())
        return list(open_clip.utils.to_2tuple(settings["model_cfg"]["vision_cfg"]["image_size"]))
    return None


def _stored_tensors(path: str) -> dict[str, torch.Tensor]:
    if path.endswith(".safetensors"):
        return open_clip.factory.load_state_dict(path)
    stored = load_plain(path)
    return stored.get("state_dict", stored)
