"""Each trainer's loader alone, on one core: from tars to batches of pictures and tokens."""

import itertools
import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from tools.bench.end_to_end import Job, with_peer_packages

_WARM_UP_BATCHES, _TIMED_BATCHES = 16, 48


def samples_per_cpu_second(side: str, job: Job) -> float:
    command = [sys.executable, "-m", __name__, side, *job.flags()]
    environment = with_peer_packages(job.peer_packages if side == "open_clip" else "") | {"OMP_NUM_THREADS": "1"}
    seconds = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.split()[-1]
    return _TIMED_BATCHES * job.batch_size / float(seconds)


def _peers_batches(flags: list[str]) -> Iterator[Any]:
    import open_clip
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    options = parse_args([*flags, "--dataset-resampled"])
    options.world_size = 1
    model, transform, _ = open_clip.create_model_and_transforms(options.model)
    tokenizer, traits = open_clip.get_tokenizer(options.model), open_clip.get_model_traits(model)
    return iter(get_wds_dataset(options, transform, True, tokenizer=tokenizer, model_traits=traits).dataloader)


def _own_batches(flags: list[str]) -> Iterator[Any]:
    from clipmill.config.layers import merge_layers
    from clipmill.config.resolve import resolve
    from clipmill.data.loader import StepLoader
    from clipmill.distributed import join_world
    from clipmill.run.build import build_run
    from clipmill.run.plan import plan_alone

    plan = plan_alone(resolve(merge_layers(("", dict(flag.split("=", 1) for flag in flags)))), 1)
    with join_world("cpu") as world:
        loader = StepLoader(plan.data.source, plan.data.sampler(plan.config), build_run(plan, world).method.transform)
        with loader.stream(range(plan.schedule.total_steps), plan.split.micro_rows(0), 0, world.device) as data:
            yield from data


def main(side: str, *flags: str) -> None:
    logging.disable(logging.WARNING)  # that the model has random weights
    batches = (_peers_batches if side == "open_clip" else _own_batches)(list(flags))
    times = [time.process_time() for _ in itertools.islice(batches, _WARM_UP_BATCHES + _TIMED_BATCHES)]
    print(times[-1] - times[_WARM_UP_BATCHES - 1])


if __name__ == "__main__":
    main(*sys.argv[1:])
