"""Train and fine-tune CLIP-style image-text models.

Every command has a function of the same name here. `dir(clipmill)` lists the public interface. Submodules are internal
and may change.
"""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING, Any

from clipmill.registry import RECIPE_COMMANDS

if TYPE_CHECKING:
    from clipmill.api.demo import DemoResult, demo
    from clipmill.api.doctor import doctor
    from clipmill.api.eval import EvalResult, Scores, evaluate
    from clipmill.api.eval import eval as eval
    from clipmill.api.export import ExportResult, export
    from clipmill.api.index import IndexResult, index
    from clipmill.api.inspect import InspectResult
    from clipmill.api.inspect import inspect as inspect
    from clipmill.api.pack import PackResult, pack
    from clipmill.api.report import Report, report
    from clipmill.api.reshard import ReshardResult, reshard
    from clipmill.api.samples import Sample, samples
    from clipmill.api.supervise import supervise
    from clipmill.api.train import train
    from clipmill.cli.submit import Submission, submit
    from clipmill.config.scales import available_scales, get_scale_config
    from clipmill.config.train_config import TrainConfig
    from clipmill.curation.dedupe import DedupeResult, dedupe
    from clipmill.curation.filters import filter as filter
    from clipmill.curation.ranking import Hit
    from clipmill.data.sweep import StoreResult
    from clipmill.errors import ClipmillError, InputError
    from clipmill.hooks.callback import TrainEvent
    from clipmill.run.doctor.results import Check, DoctorResult
    from clipmill.run.embed import embed
    from clipmill.run.loaded_model import LoadedModel, load
    from clipmill.run.result import RunResult
    from clipmill.run.search import search
    from clipmill.towers.dense import DenseTower

__version__ = "0.1.0"
# Without `eval`, `filter` and `inspect`, where a star import would hide Python's own.
__all__ = [
    "Check",
    "ClipmillError",
    "DedupeResult",
    "DemoResult",
    "DenseTower",
    "DoctorResult",
    "EvalResult",
    "ExportResult",
    "Hit",
    "IndexResult",
    "InputError",
    "InspectResult",
    "LoadedModel",
    "PackResult",
    "Report",
    "ReshardResult",
    "RunResult",
    "Sample",
    "Scores",
    "StoreResult",
    "Submission",
    "TrainConfig",
    "TrainEvent",
    "available_scales",
    "dedupe",
    "demo",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "get_scale_config",
    "index",
    "load",
    "pack",
    "report",
    "reshard",
    "samples",
    "search",
    "submit",
    "supervise",
    "train",
]

_HOMES = {
    "Check": "run.doctor.results",
    "ClipmillError": "errors",
    "DedupeResult": "curation.dedupe",
    "DemoResult": "api.demo",
    "DenseTower": "towers.dense",
    "DoctorResult": "run.doctor.results",
    "EvalResult": "api.eval",
    "ExportResult": "api.export",
    "Hit": "curation.ranking",
    "IndexResult": "api.index",
    "InputError": "errors",
    "InspectResult": "api.inspect",
    "LoadedModel": "run.loaded_model",
    "PackResult": "api.pack",
    "Report": "api.report",
    "ReshardResult": "api.reshard",
    "RunResult": "run.result",
    "Sample": "api.samples",
    "Scores": "api.eval",
    "StoreResult": "data.sweep",
    "Submission": "cli.submit",
    "TrainConfig": "config.train_config",
    "TrainEvent": "hooks.callback",
    "available_scales": "config.scales",
    "dedupe": "curation.dedupe",
    "demo": "api.demo",
    "doctor": "api.doctor",
    "embed": "run.embed",
    "eval": "api.eval",
    "evaluate": "api.eval",
    "export": "api.export",
    "filter": "curation.filters",
    "get_scale_config": "config.scales",
    "index": "api.index",
    "inspect": "api.inspect",
    "load": "run.loaded_model",
    "pack": "api.pack",
    "report": "api.report",
    "reshard": "api.reshard",
    "samples": "api.samples",
    "search": "run.search",
    "submit": "cli.submit",
    "supervise": "api.supervise",
    "train": "api.train",
}

# Two subpackages have the names of functions. Python binds a subpackage's name here only when it first imports it, so
# doing that now and removing the names leaves them to the functions for good.
for _name in ("export", "report"):
    import_module(f"clipmill.{_name}")
    globals().pop(_name, None)


def __getattr__(name: str) -> Any:
    # Lazy, so that `clipmill --help` does not wait for torch.
    if name in RECIPE_COMMANDS:
        return pkgutil.resolve_name(RECIPE_COMMANDS[name].function)
    if name not in _HOMES:
        raise AttributeError(f"module 'clipmill' has no attribute {name!r}")
    return getattr(import_module(f"clipmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, *RECIPE_COMMANDS, "__version__"]
