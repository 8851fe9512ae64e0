"""Loading files of weights, whoever wrote them, without running their pickles."""

import contextlib
import pickle
import re
import tempfile
import zipfile
from pathlib import Path

import open_clip
import torch
import xxhash

from clipmill.errors import ClipmillError, InputError, first_line, listing
from clipmill.storage.files import on_disk
from clipmill.towers.transformers_towers import TransformersModel

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def load_weights(model: torch.nn.Module, path: str) -> None:
    """open_clip's models go through open_clip, which converts layouts and resizes position embeddings."""
    try:
        with tempfile.TemporaryDirectory() as scratch, on_disk(path) as local:
            file = _unwrapped(str(local), Path(scratch))
            if isinstance(model, TransformersModel):
                unmatched = model.load_state_dict(open_clip.factory.load_state_dict(file), strict=False)
            else:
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


def read_tensors(path: str) -> dict[str, torch.Tensor]:
    """Under their plain names. Nothing for a file that does not read: `load_weights` says why."""
    with on_disk(path) as local, contextlib.suppress(Exception):
        return {_WRAPPERS.sub("", name): tensor for name, tensor in _stored_tensors(str(local)).items()}
    return {}


def digest_of(model: torch.nn.Module) -> str:
    """Tells whether weights are the same ones."""
    digest = xxhash.xxh3_128()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _unwrapped(path: str, scratch: Path) -> str:
    """The file itself, or a copy without the prefixes that DDP and torch.compile give to names."""
    if path.endswith((".npz", ".npy")):
        return path
    weights = _stored_tensors(path)
    if not any(map(_WRAPPERS.search, weights)):
        return path
    torch.save({_WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}, scratch / "weights.pt")
    return str(scratch / "weights.pt")


def _stored_tensors(path: str) -> dict[str, torch.Tensor]:
    if path.endswith(".safetensors"):
        return open_clip.factory.load_state_dict(path)
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return stored.get("state_dict", stored)
