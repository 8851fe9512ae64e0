"""The `info.pkl` that DataComp's scripts expect in a run folder. clipmill writes it, and never loads it."""

import pickle
from dataclasses import dataclass
from pathlib import Path

from clipmill.checkpoint.store import CheckpointStore
from clipmill.config.scales import in_datacomp_terms
from clipmill.options.common import CommonOptions
from clipmill.storage.urls import Place, is_url


@dataclass(frozen=True)
class _Address:
    """Unpickles as the reader's own kind of cloud path, with no client or cache of ours inside."""

    url: str

    def __reduce__(self) -> tuple[object, ...]:
        from cloudpathlib import AnyPath  # slow to import

        return AnyPath, (self.url,)


def info_pickle(config: CommonOptions, folder: Place, total_samples: int) -> bytes:
    """With the numbers that the run really uses, which flags may have changed from the preset's."""
    data = config.train_data or ""
    info = {
        "scale": Path(config.scale or "").stem,
        "checkpoint": _as_path(str(CheckpointStore(folder / "checkpoints").latest)),
        "data_dir": data if "::" in data or data.startswith("pipe:") else _as_path(data),  # a path would mangle those
        "scale_config": in_datacomp_terms(config) | {"train_num_samples": config.total_samples or total_samples},
    }
    return pickle.dumps(info, protocol=4)


def _as_path(name: str) -> _Address | Path:
    return _Address(name) if is_url(name) else Path(name)
