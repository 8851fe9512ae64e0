import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clipmill.errors import InputError
from clipmill.hooks.histograms import histogram_of


def test_a_histogram_is_numpys_of_the_finite_values():
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).double()
    histogram = histogram_of(torch.cat([values, torch.tensor([torch.inf, torch.nan])]))
    counts, edges = np.histogram(values.numpy(), bins=len(histogram.counts))
    assert histogram.counts == counts.tolist()
    assert histogram.edges == pytest.approx(edges.tolist())
    assert sum(histogram_of(torch.full((3,), 1e30)).counts) == 3
    assert histogram_of(torch.tensor([torch.nan])) is None


@pytest.mark.parametrize("fsdp", [False, True], ids=["alone", "two ranks with fsdp"])
@pytest.mark.slow
def test_histograms_hold_the_weights_and_the_unclipped_gradients(runs, fsdp):
    options = {"report_to": "tensorboard", "histogram_every_steps": 2, "max_steps": 2, "grad_clip_norm": 0.01}
    options |= {"save_every_steps": 1}
    runs.finish(ranks=2, fsdp=True, **options) if fsdp else runs.train(**options)
    events = EventAccumulator(str(runs.output_dir / "run/tensorboard")).Reload()
    found = {tag: events.Histograms(tag) for tag in events.Tags()["histograms"]}
    assert {event.step for each in found.values() for event in each} == {2}

    squares = sum(each[0].histogram_value.sum_squares for tag, each in found.items() if tag.startswith("gradients/"))
    assert squares**0.5 == pytest.approx(runs.series(key="grad_norm")[2], rel=1e-4)
    before = runs.checkpoints() / ("step_1.pt/weights.pt" if fsdp else "step_1.pt")
    for name, weight in torch.load(before, weights_only=True)["state_dict"].items():
        drawn = found[f"weights/{name}"][0].histogram_value
        assert (drawn.num, drawn.max) == (weight.numel(), weight.max())
    for line in runs.lines():
        assert "loss" in line


def test_histograms_need_a_destination(runs):
    with pytest.raises(InputError, match="--report-to"):
        runs.train(histogram_every_steps=1)
