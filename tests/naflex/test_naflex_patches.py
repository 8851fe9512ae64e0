import random

import numpy as np
import open_clip
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from timm.data.naflex_transforms import RandomResizedCropToSequence
from transformers.models.siglip2.image_processing_siglip2 import get_image_size_for_max_num_patches

from clipmill.data.augment import Augment
from clipmill.distributed import World
from clipmill.images.crop import crop_box, shaped_like
from clipmill.models.factory import build_model
from clipmill.options.data import Augmentation
from clipmill.options.model import ModelOptions
from clipmill.towers.patches import patched_size
from tests.support.gradients import assembled
from tests.support.naflex import SHAPES
from tests.support.samples import picture

IMAGES = [picture(number, shape) for number, shape in enumerate(SHAPES)]


def given_to_the_library(built, grids):
    tower = built.stock_towers()["image"]
    return tower.library_inputs(tower.collate(grids))


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([1, 7, 128, 1024]), st.sampled_from([4, 14, 16]))
def test_sizes_are_transformers(height, width, seq_len, patch_size):
    theirs = get_image_size_for_max_num_patches(height, width, patch_size, seq_len)
    assert patched_size(height, width, seq_len, patch_size) == theirs


def test_the_longest_image_becomes_one_line_of_patches():
    assert patched_size(1, 200_000_000, 16, 4) == (4, 64)


def test_evaluation_patches_are_open_clips(naflex):
    built = build_model(ModelOptions(model=naflex, use_naflex=True))
    _, _, make = open_clip.create_model_and_transforms(naflex, aug_cfg={"naflex": True, "use_timm": True})
    ours = given_to_the_library(built, list(map(built.pixels, IMAGES)))
    for row, image in enumerate(IMAGES):
        theirs, valid = make(20, 4)(image), ours["patch_valid"][row]
        torch.testing.assert_close(ours["patches"][row, valid].flatten(1), theirs["patches"])
        assert ours["patch_coord"][row, valid].equal(theirs["patch_coord"])


def test_evaluation_patches_are_transformers(siglip2):
    built = build_model(ModelOptions(model=siglip2))
    theirs = transformers.AutoImageProcessor.from_pretrained(siglip2[3:])(IMAGES, return_tensors="pt")
    torch.testing.assert_close(given_to_the_library(built, list(map(built.pixels, IMAGES))), dict(theirs))


@pytest.mark.parametrize("size", [(1, 1), (100, 20_000), (16_000, 400)])
def test_tiny_and_long_images_get_the_librarys_own_patches(naflex, siglip2, size):
    image = picture(0, size)
    built = build_model(ModelOptions(model=siglip2, naflex_seq_lens=[1024]))
    processor = transformers.AutoImageProcessor.from_pretrained(siglip2[3:], max_num_patches=1024)
    ours, theirs = built.transform(image), processor(image, return_tensors="pt")
    torch.testing.assert_close(ours, {name: tensor[0] for name, tensor in theirs.items()})
    assert list(built.pixels(image).shape[:2]) == theirs["spatial_shapes"][0].tolist()

    built = build_model(ModelOptions(model=naflex, use_naflex=True, naflex_seq_lens=[1024]))
    _, _, make = open_clip.create_model_and_transforms(naflex, aug_cfg={"naflex": True, "use_timm": True})
    padded, theirs = built.transform(image), make(1024, 4)(image)["patches"]
    torch.testing.assert_close(padded["patches"][padded["patch_valid"]].flatten(1), theirs)
    torch.testing.assert_close(given_to_the_library(built, [built.pixels(image)])["patches"][0].flatten(1), theirs)


def test_an_endless_image_is_shortened_before_its_short_side_is_enlarged(siglip2, monkeypatch):
    built, sizes = build_model(ModelOptions(model=siglip2)), []
    kind = type(built.image_processor)
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *own, **more: sizes.append(more["images"].size) or call(*own, **more))
    assert built.pixels(picture(0, (1, 1_000_000))).shape[:2] == (20, 1)
    assert sizes == [(1, 20 * 256)]


@pytest.mark.parametrize("use_timm", [False, True])
def test_training_patches_of_the_whole_image_are_open_clips_within_rounding(naflex, use_timm):
    built = build_model(ModelOptions(model=naflex, use_naflex=True))
    augment = Augment(Augmentation(scale=(1, 1), ratio=(1, 1), use_timm=use_timm), built.preprocess)
    for image in IMAGES:
        ours, theirs = given_to_the_library(built, [augment(np.array(image), 0)]), built.transform(image)
        torch.testing.assert_close(ours["patches"][0], theirs["patches"][theirs["patch_valid"]], atol=0.04, rtol=0)


def test_scaled_decoding_keeps_enough_pixels_for_the_largest_patches(runs):
    options = runs.options | {"scaled_decoding": True, "naflex_seq_lens": [16, 100], "naflex_patch_sizes": [4, 8]}
    _, parts, _ = assembled(options, World(torch.device("cpu")))
    assert parts.method.transform.read.enough_side >= 10 * 8


def test_crops_are_distributed_as_timms():
    settings, draws, image = Augmentation(scale=(0.5, 1)), random.Random(0), torch.empty(3, 100, 400)
    ours = [crop_box(400, 100, shaped_like(400, 100, settings), draws) for _ in range(2000)]
    random.seed(0)
    theirs = [RandomResizedCropToSequence.get_params(image, settings.scale, settings.ratio)[0] for _ in range(2000)]
    ours, theirs = np.array(ours)[:, [1, 0, 3, 2]], np.array(theirs)
    assert ours.mean(0) == pytest.approx(theirs.mean(0), rel=0.08)
    assert ours.std(0) == pytest.approx(theirs.std(0), rel=0.08)
