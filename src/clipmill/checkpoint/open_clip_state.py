"""Reading the checkpoints of open_clip's trainer, whose optimizer state goes by number and not by name."""

import pickle
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import open_clip
from open_clip.transformer import TextTransformer
from torch import Tensor, nn

from clipmill.contracts import Json
from clipmill.engine.optimizers import decay_groups
from clipmill.models.weights import load_plain, plain_name
from clipmill.options.common import CommonOptions
from clipmill.storage.urls import Place
from clipmill.towers.tower import LibraryModule

_Groups = Sequence[Sequence[str]]  # of parameters' names


@dataclass(frozen=True)
class OpenClipState:
    path: Place
    contents: Json  # its tensors are mapped from the file

    @property
    def epochs(self) -> int:
        return self.contents["epoch"]

    @property
    def groups(self) -> list[Json]:
        return self.contents["optimizer"]["param_groups"]

    @property
    def step(self) -> int:
        """Before version 4 only the optimizer counted, and it leaves out the steps that float16 skipped."""
        if "global_step" in self.contents:
            return self.contents["global_step"]
        counters = [*self.groups, *self.contents["optimizer"]["state"].values()]
        return -(-max(int(each.get("step", 0)) for each in counters) // self.epochs) * self.epochs

    @property
    def batch_size(self) -> int | None:
        """Over all ranks. Versions before 4 do not tell."""
        size, rest = divmod(self.contents.get("samples_seen", 0), self.step)
        return size if size and not rest else None

    @property
    def last_lr(self) -> float:
        return max(float(group["lr"]) for group in self.groups)

    def states_by_name(self, model: nn.Module, options: CommonOptions) -> dict[str, tuple[Json, Json]] | None:
        """Each parameter's state and its group. None unless they fit `model`, which is locked as open_clip had it."""
        states, parameters = self.contents["optimizer"]["state"], dict(model.named_parameters())
        for names in self._possible_groups(model, options):
            if list(map(len, names)) != [len(group["params"]) for group in self.groups]:
                continue
            found = {
                name: (states[key], group)
                for group, own in zip(self.groups, names, strict=True)
                for key, name in zip(group["params"], own, strict=True)
                if states.get(key)
            }
            if all(name in parameters and _fits(state, parameters[name]) for name, (state, _) in found.items()):
                return found
        return None

    def _possible_groups(self, model: nn.Module, options: CommonOptions) -> Iterator[_Groups]:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        exempt = set(decay_groups(model, options.wd, options.wd_exclude)[0]["params"])
        if any(isinstance(key, str) for group in self.groups for key in group["params"]):  # as FSDP saves them
            yield [list(map(plain_name, group["params"])) for group in self.groups]
        elif "group_name" in self.groups[0]:
            scales, patterns = _layer_scales(model, options), options.opt_fallback_list
            keys = {
                name: (p in exempt, any(fnmatchcase(name, each) for each in patterns), round(scales.get(p, 1), 8))
                for name, p in trained.items()
            }
            yield [[name for name in trained if keys[name] == _key_of(group)] for group in self.groups]
        else:
            saved = [name for name in map(plain_name, self.contents["state_dict"]) if name in trained]
            yield _split(saved, {name for name in saved if _was_exempt(name, trained[name])})
            yield _split(saved, {name for name in saved if trained[name] in exempt})  # as timm's optimizers had it


def read_open_clip_state(path: Place, local: Path) -> OpenClipState | None:
    """None for any other file, such as bare weights."""
    if not local.is_file() or not zipfile.is_zipfile(local):
        return None
    try:
        contents = load_plain(str(local))
    except (pickle.UnpicklingError, RuntimeError):
        return None  # the reader of weights gives the reason
    if not (isinstance(contents, dict) and "state_dict" in contents and isinstance(contents.get("epoch"), int)):
        return None
    optimizer, state = contents.get("optimizer"), OpenClipState(path, contents)
    has_state = isinstance(optimizer, dict) and optimizer.get("param_groups") and "state" in optimizer
    return state if has_state and state.epochs > 0 and state.step else None


def _key_of(group: Json) -> tuple[bool, bool, float]:
    """In version 4, what the parameters of a group have in common."""
    return "no_wd" in group["group_name"], bool(group.get("use_fallback")), round(group.get("lr_scale", 1), 8)


def _layer_scales(model: LibraryModule, options: CommonOptions) -> dict[Tensor, float]:
    """By open_clip's own layers, which in timm's towers are not ours."""
    towers = []
    if options.text_layer_decay:
        text = TextTransformer.layer_groups(model) if isinstance(model, open_clip.CLIP) else model.text.layer_groups()
        towers.append((text, options.text_layer_decay))
    if options.image_layer_decay:
        towers.append((model.visual.layer_groups(), options.image_layer_decay))
    return {
        parameter: decay**depth
        for layers, decay in towers
        for depth, (_, members) in enumerate(reversed(layers))
        for member in members
        for parameter in ([member] if isinstance(member, Tensor) else member.parameters())
    }


def _split(names: list[str], exempt: set[str]) -> _Groups:
    return [name for name in names if name in exempt], [name for name in names if name not in exempt]


def _was_exempt(name: str, parameter: Tensor) -> bool:
    """From weight decay, in versions 2 and 3."""
    return parameter.ndim < 2 or any(part in name for part in ("bn", "ln", "bias", "logit_scale"))


def _fits(state: Json, parameter: Tensor) -> bool:
    """FSDP gives scalars a dimension."""
    moments = (state[kind] for kind in ("exp_avg", "momentum_buffer") if isinstance(state.get(kind), Tensor))
    return all(moment.squeeze().shape == parameter.squeeze().shape for moment in moments)
