"""Where a run's files are. `Workspace` writes them."""

from dataclasses import dataclass

from clipmill.checkpoint.store import CheckpointStore
from clipmill.contracts import Json
from clipmill.errors import InputError
from clipmill.options.derived import run_folder
from clipmill.options.outputs import CheckpointOptions
from clipmill.storage.journal import METRICS, Journal
from clipmill.storage.urls import Place, is_within, place_of


@dataclass(frozen=True)
class RunFolder:
    path: Place
    mirror: Place | None = None

    @classmethod
    def of(cls, config: CheckpointOptions) -> "RunFolder":
        path = run_folder(config)
        mirror = place_of(config.remote_sync) / str(config.name) if config.remote_sync else None
        if mirror and is_within(mirror, path):
            raise InputError(f"--remote-sync {config.remote_sync} would mirror {path} into itself. Give another place.")
        return cls(path, mirror)

    @property
    def homes(self) -> list[Place]:
        return [self.path, self.mirror] if self.mirror else [self.path]

    @property
    def config(self) -> Place:
        return self.path / "config.yaml"

    @property
    def stores(self) -> list[CheckpointStore]:
        """One in each home."""
        return [CheckpointStore(home / "checkpoints") for home in self.homes]

    def holds(self, checkpoint: Place) -> bool:
        return any(is_within(checkpoint.parent, store.folder) for store in self.stores)

    def evaluations(self) -> list[Json]:
        lines = Journal(self.path / METRICS).entries()
        return [line for line in lines if any(name.startswith("eval/") for name in line)]
