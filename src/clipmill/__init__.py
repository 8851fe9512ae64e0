"""Train and fine-tune CLIP-style image-text models.

The names in `__all__` are the public interface. Submodules are internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clipmill.config.scales import available_scales, get_scale_config
    from clipmill.config.train_config import TrainConfig
    from clipmill.curation.dedupe import DedupeResult, dedupe
    from clipmill.curation.filters import filter as filter
    from clipmill.curation.ranking import Hit
    from clipmill.data.sweep import StoreResult
    from clipmill.errors import ClipmillError, InputError
    from clipmill.run.doctor.checkup import doctor
    from clipmill.run.doctor.results import Check, DoctorResult
    from clipmill.run.embed import embed
    from clipmill.run.load import LoadedModel, load
    from clipmill.run.search import search
    from clipmill.run.trainer import RunResult, train
    from clipmill.towers.dense import DenseTower

__version__ = "0.1.0"
__all__ = [
    "Check",
    "ClipmillError",
    "DedupeResult",
    "DenseTower",
    "DoctorResult",
    "Hit",
    "InputError",
    "LoadedModel",
    "RunResult",
    "StoreResult",
    "TrainConfig",
    "available_scales",
    "dedupe",
    "doctor",
    "embed",
    "get_scale_config",
    "load",
    "search",
    "train",
]

_HOMES = {
    "Check": "run.doctor.results",
    "ClipmillError": "errors",
    "DedupeResult": "curation.dedupe",
    "DenseTower": "towers.dense",
    "DoctorResult": "run.doctor.results",
    "Hit": "curation.ranking",
    "InputError": "errors",
    "LoadedModel": "run.load",
    "RunResult": "run.trainer",
    "StoreResult": "data.sweep",
    "TrainConfig": "config.train_config",
    "available_scales": "config.scales",
    "dedupe": "curation.dedupe",
    "doctor": "run.doctor.checkup",
    "embed": "run.embed",
    "filter": "curation.filters",  # not in `__all__`, where a star import would hide the built-in function
    "get_scale_config": "config.scales",
    "load": "run.load",
    "search": "run.search",
    "train": "run.trainer",
}


def __getattr__(name: str) -> object:
    # Lazy, so that `clipmill --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'clipmill' has no attribute {name!r}")
    return getattr(import_module(f"clipmill.{_HOMES[name]}"), name)
