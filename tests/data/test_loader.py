import os
import tracemalloc

import pytest
import torch

from clipmill.distributed import World
from clipmill.engine.batch_split import BatchSplit
from clipmill.errors import InputError
from tests.support.gradients import assembled
from tests.support.processes import children_of
from tests.support.samples import pair, pair_shards

CPU = World(torch.device("cpu"))
DAMAGE = {3: pair(3)[1]["jpg"][:650], 8: b"", 14: b"<html>Not found</html>"}


def loader_for(runs, **options):
    return assembled(runs.options | {"fast_towers": False, "aug_cfg": {"scale": (0.3, 1)}} | options, CPU)[2]


def global_batches(loader, steps, ranks, micro_batches, workers):
    split, streams = BatchSplit(12, ranks, micro_batches), []
    for rank in range(ranks):
        with loader.stream(steps, split.micro_rows(rank), workers, CPU.device) as data:
            streams.append(list(data))
    return [
        (
            {name: torch.cat([b[name] for part in parts for b in part.micro_batches]) for name in ("images", "tokens")},
            [damage.key for part in parts for damage in part.damaged],
        )
        for parts in zip(*streams, strict=True)
    ]


def test_batches_and_replacements_are_the_same_for_any_ranks_and_workers(runs, tmp_path):
    data = pair_shards(tmp_path / "data", 24, replace={n: {"jpg": image, "txt": b"x"} for n, image in DAMAGE.items()})
    loader = loader_for(runs, train_data=data)
    expected = global_batches(loader, range(4), 1, 1, 0)
    assert sorted(int(key) for _, keys in expected for key in keys) == sorted([*DAMAGE] * 2)
    for layout in [(5, 2, 0), (2, 3, 2)]:
        for (tensors, keys), theirs in zip(global_batches(loader, range(1, 4), *layout), expected[1:], strict=True):
            torch.testing.assert_close(tensors, theirs[0], rtol=0, atol=0)
            assert keys == theirs[1]


def test_data_with_nothing_sound_ends_in_a_short_error(runs, tmp_path):
    data = pair_shards(tmp_path / "data", 3, replace={n: {"jpg": b"<html>", "txt": b"x"} for n in range(3)})
    with pytest.raises(InputError, match=r"(?s)^100 samples in a row are unusable.*not an image"):
        global_batches(loader_for(runs, train_data=data), range(1), 1, 1, workers=1)


@pytest.mark.slow
def test_memory_and_open_files_level_off_over_hundreds_of_passes(runs, tmp_path):
    loader = loader_for(runs, train_data=pair_shards(tmp_path / "data", 12, shard_size=2))
    usage = {}
    tracemalloc.start()
    try:
        with loader.stream(range(300), [range(12)], 0, CPU.device) as data:
            for step, _ in enumerate(data):
                if step in (100, 299):
                    usage[step] = tracemalloc.get_traced_memory()[0], len(os.listdir("/proc/self/fd"))
    finally:
        tracemalloc.stop()
    assert usage[299][0] - usage[100][0] < 200_000
    assert usage[299][1] <= usage[100][1]


def test_leaving_early_leaves_no_worker(runs):
    before = set(children_of(os.getpid()))
    with loader_for(runs).stream(range(10**12), [range(12)], 2, CPU.device) as data:
        next(data)
        assert len(set(children_of(os.getpid())) - before) == 2
    assert set(children_of(os.getpid())) <= before
