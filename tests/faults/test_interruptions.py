import os
import signal
import time
from functools import partial

import pytest
import torch

from tests.support import sabotage
from tests.support.processes import children_of, is_running
from tests.support.samples import TINY_RESNET, TINY_VIT, pair_shards, tiny_model

slow = partial(pytest.param, marks=pytest.mark.slow)
ENDLESS = {"max_steps": 10**6, "workers": 2}


def assert_gone(pids):
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert pids
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("ranks", "vision", "options"),
    [
        slow(None, TINY_VIT | {"patch_dropout": 0.3}, {"workers": 2, "accum_freq": 2, "precision": "amp"}),
        (2, TINY_RESNET, {"siglip": True}),
        slow(3, TINY_VIT | {"patch_dropout": 0.3}, {"accum_freq": 2, "grad_clip_norm": 1}),
        slow(3, TINY_VIT, {"ddp_static_graph": True}),
    ],
    ids=["one process", "two ranks", "three ranks", "static graph"],
)
@pytest.mark.slow
def test_a_run_killed_in_a_step_and_in_a_save_ends_with_the_same_bits(runs, tmp_path, classes, ranks, vision, options):
    options |= {"model": tiny_model(tmp_path, vision), "ranks": ranks, "max_steps": 12, "save_every_steps": 3}
    options |= {"zeroshot_data": classes, "eval_every_steps": 4}
    runs.finish("unbroken", **options)

    assert runs.start("killed", before=partial(sabotage.die_in_step, 6), **options).wait()[0] == -signal.SIGKILL
    assert runs.saved_steps("killed") == [3]
    assert max(runs.series("killed")) == 5

    assert runs.start("killed", before=partial(sabotage.die_while_saving, 9), **options).wait()[0] == -signal.SIGKILL
    assert runs.saved_steps("killed") == [3, 6]
    assert list(runs.checkpoints("killed").glob(".step_9.pt.*"))

    runs.finish("killed", **options)
    runs.assert_same_bits("killed", "unbroken")
    assert runs.series("killed", "eval/zeroshot_top5") == runs.series("unbroken", "eval/zeroshot_top5")
    assert not list(runs.checkpoints("killed").glob(".*"))


def note_batches(folder):
    def note(step, micro_batches):
        seen = {name: torch.cat([batch[name] for batch in micro_batches]) for name in ("images", "tokens")}
        torch.save(seen, folder / f"{step}-{os.environ.get('RANK', 0)}.pt")

    folder.mkdir(exist_ok=True)
    sabotage.before_steps(note)


def noted(folder, step):
    parts = [torch.load(path) for path in sorted(folder.glob(f"{step}-*.pt"))]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@pytest.mark.slow
def test_other_ranks_and_workers_see_the_same_samples_crops_and_losses(runs, tmp_path, shards):
    small = pair_shards(tmp_path / "small", 9, first=500, replace={503: {"jpg": b"", "txt": b"x"}})
    options = {"train_data": f"{shards}::{small}", "train_data_upsampling_factors": "1::5", "max_steps": 12}
    options |= {"aug_cfg": "scale=(0.2,1)", "no_fast_towers": True, "global_batch_size": None}
    runs.finish("whole", before=partial(note_batches, tmp_path / "whole"), batch_size=14, **options)

    options["before"] = partial(note_batches, tmp_path / "moved")
    runs.finish("moved", ranks=2, batch_size=7, workers=1, stop_after_step=4, **options)
    runs.finish("moved", ranks=3, batch_size=2, stop_after_step=8, **options)
    runs.finish("moved", batch_size=7, workers=3, **options)

    for step in range(1, 13):
        torch.testing.assert_close(noted(tmp_path / "moved", step), noted(tmp_path / "whole", step), rtol=0, atol=0)
    assert runs.series("moved") == pytest.approx(runs.series("whole"), rel=1e-5)
    assert runs.lines("moved", "damaged.jsonl") == runs.lines("whole", "damaged.jsonl") != []


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, None), (signal.SIGINT, None), (signal.SIGTERM, 2)])
@pytest.mark.slow
def test_a_signal_saves_and_exits_cleanly(runs, number, ranks):
    job = runs.start(ranks=ranks, **ENDLESS)
    job.wait_until(lambda: len(runs.lines()) > 2)
    workers = children_of(job.processes[-1].pid)
    job.signal_group(number, rank=-1)  # one rank alone, and twice
    job.signal_group(number, rank=-1)
    assert not any(job.wait())
    assert "Traceback" not in job.stderr
    assert runs.saved_steps() == [max(runs.series())]
    assert_gone(workers)

    last = runs.saved_steps()[0] + 2
    for name in ("run", "unbroken"):
        runs.finish(name, ranks=ranks, stop_after_step=last, **ENDLESS)
    runs.assert_same_bits("run", "unbroken")


def lose_the_logs_reader():
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(reader)


def test_a_run_outlives_the_reader_of_its_log(runs):
    runs.start(before=lose_the_logs_reader).wait()
    assert runs.saved_steps() == [8]


def test_a_read_error_on_one_rank_lets_all_save(runs):
    job = runs.start(ranks=2, before=partial(sabotage.fail_to_read, step=5, rank=1))
    assert job.wait() == [1, 1]
    assert "Traceback" not in job.stderr
    assert runs.saved_steps() == [4]
    assert "the disk is gone" in (runs.output_dir / "run" / "out.log").read_text()


def test_a_second_job_is_refused_but_a_dead_jobs_lock_blocks_nobody(runs):
    first = runs.start(save_every_steps=2, **ENDLESS)
    first.wait_until(runs.saved_steps)
    second = runs.start(ranks=2, **ENDLESS)
    assert second.wait() == [2, 2]
    assert f"in use by another job (process {first.processes[0].pid} on" in second.stderr

    workers = children_of(first.processes[0].pid)
    first.kill()
    step = runs.saved_steps()[-1] + 1
    assert runs.train(stop_after_step=step, max_steps=10**6).step == step
    assert_gone(workers)


def test_a_time_limit_stops_all_ranks_at_one_step(runs):
    job = runs.finish(ranks=2, max_steps=10**6, max_train_minutes=0.001)
    assert runs.saved_steps() == [max(runs.series())]
    assert "Stopped (--max-train-minutes)" in job.stderr
