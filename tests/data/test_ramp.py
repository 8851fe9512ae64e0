"""Augmentation that grows with the step."""

import numpy as np
import pytest
import torch

from clipmill.data.augment import Augment
from clipmill.data.ramp import Ramp
from clipmill.options.data import Augmentation
from tests.support.samples import picture

PREPROCESS = {"size": (16, 16), "mean": (0.5,) * 3, "std": (0.5,) * 3, "interpolation": "bicubic"}
STRONG = {"scale": (0.2, 0.6), "color_jitter": (0.8, 0.8, 0.8, 0.3), "color_jitter_prob": 1, "gray_scale_prob": 0.5}
WITH_TIMM = {"scale": (0.2, 0.6), "color_jitter": 0.8, "re_prob": 1, "use_timm": True}


def test_the_strength_rises_in_a_line():
    assert [Ramp(20, 60, 10)(step) for step in range(8)] == [0, 0, 0.25, 0.5, 0.75, 1, 1, 1]
    assert [Ramp(20, 20, 10)(step) for step in range(4)] == [0, 0, 1, 1]


@pytest.mark.parametrize("settings", [STRONG, WITH_TIMM], ids=["own", "timm"])
def test_no_strength_leaves_a_picture_alone_and_full_strength_is_the_usual(settings):
    augment, pixels = Augment(Augmentation(**settings), PREPROCESS), np.array(picture(0, (16, 16)))
    plain = (torch.tensor(pixels) / 127.5 - 1) if settings.get("use_timm") else torch.tensor(pixels)

    def change(strength):
        return sum((augment.at_strength(strength)(pixels, seed).float() - plain).abs().mean() for seed in range(12))

    assert change(0) < 1e-5 < change(0.2) < change(0.6) < change(1)
    assert torch.equal(augment.at_strength(1)(pixels, 5), augment(pixels, 5))


def test_a_ramp_changes_the_steps_after_its_start_and_resumes_exactly(runs, cli):
    ramp = {"aug_cfg": STRONG, "aug_ramp_start": 0.24, "aug_ramp_epochs": 0.36, "max_steps": 6}  # steps 3 to 5
    runs.train("unbroken", **ramp)
    runs.train("plain", aug_cfg={"scale": (1, 1), "ratio": (1, 1)}, max_steps=6, stop_after_step=3)
    assert [runs.series("unbroken")[step] == runs.series("plain")[step] for step in (1, 2, 3)] == [True, True, False]

    runs.train(**ramp, stop_after_step=3)
    runs.train(**ramp)
    runs.assert_same_bits("run", "unbroken")

    def kept_share(step):
        rows = cli("samples", runs.output_dir / "run", "--step", step, "--json")
        return np.mean([row["crop"][2] * row["crop"][3] / (row["width"] * row["height"]) for row in rows])

    assert kept_share(2) > 0.8 > kept_share(4) > kept_share(6)
