from collections.abc import Callable
from typing import TYPE_CHECKING

from clipmill.api.train import config_from
from clipmill.config.arguments import PathName
from clipmill.config.train_config import TrainConfig
from clipmill.options.base import RawOptions
from clipmill.terminal import show_logs

if TYPE_CHECKING:
    from clipmill.run.doctor.results import DoctorResult


def doctor(
    config: TrainConfig | RawOptions | PathName | None = None,
    *,
    on_result: "Callable[[DoctorResult], object] | None" = None,
    **options: object,
) -> "DoctorResult":
    """Check that this machine or allocation is fit for a training job. Under torchrun, call this in every process.

    It checks the devices, the data, the loader's rate per core, /dev/shm, the limit of open files, the run folder, the
    collectives and their bandwidth, and one update against the plain path: the stock towers and a dense loss. Without
    data it uses synthetic pairs, and without a model too, a small ViT. It leaves no files, and a run may be using the
    run folder meanwhile.

    A failed check is part of the result, and raises nothing. One that gives no answer for `rank_timeout` seconds (here
    120 by default, but 1,200 for the update) fails, and its thread is left behind.

    Args:
        config: The path of a YAML file of options, a mapping of options, or a `TrainConfig`.
        on_result: Called on the first rank before any rank returns, since a launcher may end all ranks when one exits.
        **options: The options of `train`. They override `config`.
    """
    show_logs()
    config = config_from(config, options)

    from clipmill.run.doctor.checkup import check_up

    return check_up(config, on_result)
