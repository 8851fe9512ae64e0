"""Messages between a job's supervisor and its ranks, since torchrun passes on neither warnings nor exit codes.

They are files in a temporary folder on the supervisor's node. Only that node's ranks see it, and that is enough:
they share what they learn with the others. So nothing here needs a shared file system.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clipmill.distributed_env import rank_from_env

VARIABLE = "CLIPMILL_MAILBOX"


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    @classmethod
    def find(cls) -> "Mailbox | None":
        folder = os.environ.get(VARIABLE, "")
        return cls(Path(folder)) if os.path.isdir(folder) else None

    def ask_to_stop(self) -> None:
        self._post("stop")

    def is_asked_to_stop(self) -> bool:
        return (self.folder / "stop").exists()

    def note_interruption(self) -> None:
        """The run stops because it was told to, and has work left."""
        self._post("interrupted")

    def was_interrupted(self) -> bool:
        return (self.folder / "interrupted").exists()

    def note_exit(self, code: int) -> None:
        self._post(f"exit.{place.rank if (place := rank_from_env()) else 0}", str(code))

    def exit_codes(self) -> set[int]:
        return {int(path.read_text() or 1) for path in self.folder.glob("exit.*")}

    def _post(self, name: str, text: str = "") -> None:
        with suppress(OSError):  # a lost message costs a requeue at worst; an error could cost the checkpoint
            (self.folder / name).write_text(text)
