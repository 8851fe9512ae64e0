"""Evaluation transforms take bounded memory, whatever a picture's aspect ratio."""

import resource
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

import clipmill
from clipmill.models.from_open_clip import evaluation_transform
from tests.support.processes import Job
from tests.support.published import tiny_transformers_model
from tests.support.samples import encode, pair_shards, picture


@pytest.mark.parametrize("resize_mode", ["shortest", "longest", "squash"])
def test_ordinary_pictures_are_unchanged_and_long_ones_nearly(resize_mode):
    settings = {"size": 32, "resize_mode": resize_mode}
    theirs = open_clip.transform.image_transform_v2(open_clip.transform.PreprocessCfg(**settings), is_train=False)
    ours = evaluation_transform(settings)
    for size in ((50, 37), (10, 320), (1000, 40)):
        assert torch.equal(ours(picture(0, size)), theirs(picture(0, size)))
    for size in ((9001, 10), (10, 9000)):
        torch.testing.assert_close(ours(picture(0, size)), theirs(picture(0, size)), atol=0.05, rtol=0)


def transform_strips_in_little_memory(models):
    transforms = [clipmill.load(model).transform for model in models]
    for transform in transforms:
        transform(picture(0))
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
    row = np.zeros((1, 2_000_000, 3), np.uint8)
    for transform in transforms:
        for pixels in (row, row.transpose(1, 0, 2)):
            assert transform(Image.fromarray(pixels)).shape == (3, 16, 16)


def test_a_strip_takes_little_memory_in_either_library(tmp_path, model):
    models = [model, *(tiny_transformers_model(tmp_path / kind, kind) for kind in ("clip", "siglip"))]
    job = Job(transform_strips_in_little_memory, models)
    assert job.wait() == [0], job.stderr


def test_strips_are_shown_in_the_report(tmp_path, runs, logged):
    strips = {
        n: {"png": encode(picture(n, size)), "txt": b"a strip"} for n, size in enumerate([(70000, 1), (1, 70000)])
    }
    run = runs.train(train_data=pair_shards(tmp_path / "strips", 4, replace=strips), max_steps=1).folder
    assert (run / "gallery.json").read_text().count('"jpeg"') == 4
    assert [message for message in logged if "Could not write" in message] == []
