"""torchrun as the sbatch scripts need it: `python -m clipmill.cluster.torchrun` takes torchrun's flags.

It waits ten minutes for its ranks to save after passing a signal on. torchrun itself kills them after 30 seconds, and
only its newest versions have an option for that. Under srun, `--node-rank` defaults to SLURM's number of the node.
"""

import os
import signal
import sys
from collections.abc import Sequence

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import PContext, SignalException

_SECONDS_TO_SAVE = 600


def main(words: Sequence[str] | None = None) -> None:
    close = PContext.close

    def close_after_saving(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        was_signalled = isinstance(sys.exception(), SignalException)  # after a failure there is no save to wait for
        close(self, death_sig, max(timeout, _SECONDS_TO_SAVE) if was_signalled else timeout)

    PContext.close = close_after_saving  # type: ignore[method-assign]
    os.environ.setdefault("PET_NODE_RANK", os.environ.get("SLURM_NODEID", "0"))
    run.main(words)


if __name__ == "__main__":
    main()
