"""What every recipe inherits from the engine."""

import pytest
import torch

import clipmill
from tests.support.gradients import assert_same_gradients, engine_gradients
from tests.support.jobs import JOBS
from tests.support.processes import on_ranks
from tests.support.published import embed
from tests.support.samples import caption, picture

QUICK = ("contrastive",)


@pytest.mark.parametrize("job", [pytest.param(job, marks=[] if job in QUICK else pytest.mark.slow) for job in JOBS])
def test_ranks_accumulation_stopping_and_export_change_nothing(runs, tmp_path, classes, job):
    runs.options |= JOBS[job](tmp_path, classes) | {"export": "native", "max_steps": 4}
    unbroken = runs.train("unbroken")
    runs.train(stop_after_step=2)

    # From step 2, where an adapter's two halves both have gradients.
    layouts = [{}, {"accum_freq": 3}, {"accum_freq": 2, "fsdp": True}]
    cases = [runs.options | {"name": "run"} | layout for layout in layouts]
    [plain, accumulated] = engine_gradients(cases[:2])
    floor = 1e-5 * max(gradient.norm() for gradient in plain[1].values())  # softmax ignores a key's bias
    expected = plain[0], {name: gradient for name, gradient in plain[1].items() if gradient.norm() > floor}
    for loss, gradients, _ in [accumulated, *on_ranks(2, engine_gradients, cases)[1]]:
        assert_same_gradients((loss, {name: gradients[name] for name in expected[1]}), expected, 1e-4)

    runs.train()
    runs.assert_same_bits("run", "unbroken")
    inputs = [picture(0, (16, 16))], [caption(1), caption(2)]
    exported, trained = (
        embed(clipmill.load(path), *inputs) for path in (runs.output_dir / "run/export", unbroken.folder)
    )
    torch.testing.assert_close(exported, trained)
