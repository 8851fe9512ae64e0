"""What `--debug` and `--log-local` add to the log."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import torch

from clipmill.distributed import World
from clipmill.distributed_env import rank_from_env
from clipmill.options.common import CommonOptions
from clipmill.storage.urls import Place
from clipmill.terminal import LineFormatter, log

_LIBRARIES = ("torch", "open_clip_torch", "timm")


@contextmanager
def more_logs(config: CommonOptions, folder: Place, world: World) -> Iterator[None]:
    with ExitStack() as undo:
        place = rank_from_env()
        if config.log_local and isinstance(folder, Path) and place and place.rank and not place.local_rank:
            folder.mkdir(parents=True, exist_ok=True)
            handler = logging.FileHandler(folder / f"out-{place.rank}.log", encoding="utf-8")
            handler.setFormatter(LineFormatter("%(asctime)s"))
            log.addHandler(handler)
            undo.callback(handler.close)
            undo.callback(log.removeHandler, handler)
        if config.debug:
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.DEBUG)
            log.debug(f"rank {world.rank} of {world.size} on {socket.gethostname()}, with {world.device}")
            log.debug(", ".join(f"{name} {version(name)}" for name in _LIBRARIES))
            for name, value in sorted(config.model_dump(mode="json").items()):
                log.debug(f"option {name}: {value}")
        yield


def log_parameter_groups(optimizer: torch.optim.Optimizer, parameters: dict[str, torch.Tensor]) -> None:
    names = {parameter: name for name, parameter in parameters.items()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            settings = (
                f"weight decay {group.get('weight_decay', 0):g}, {group.get('rate_share', 1):g} of the learning rate"
            )
            log.debug(f"parameter {names[parameter]}: {list(parameter.shape)}, {settings}")
