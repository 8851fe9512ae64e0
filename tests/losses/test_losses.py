import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss, SigLipLoss

from clipmill.distributed import split_evenly
from clipmill.losses.clip import clip_loss, dense_clip_loss
from clipmill.losses.siglip import siglip_loss
from tests.support.sizes import LargestTensor


def inputs(count, scalars, dtype=torch.float64):
    draws = torch.Generator().manual_seed(count)
    features = [F.normalize(torch.randn(count, 6, generator=draws, dtype=dtype), dim=-1) for _ in range(2)]
    return [each.requires_grad_() for each in (*features, *(torch.tensor(value, dtype=dtype) for value in scalars))]


def with_gradients(loss, leaves):
    return loss, *torch.autograd.grad(3 * loss, leaves)


def dense_siglip(images, texts, scale, bias):
    signs = 2 * torch.eye(len(images), dtype=images.dtype) - 1
    return -F.logsigmoid(signs * (scale * images @ texts.T + bias)).sum() / len(images)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(2, 9), st.sampled_from([1.0, 14.0, 100.0]), st.booleans())
def test_shares_in_any_tiles_add_up_to_the_dense_loss(count, ranks, tile, scale, siglip):
    ours, dense = (siglip_loss, dense_siglip) if siglip else (clip_loss, ClipLoss())
    leaves = inputs(count, (scale, -10.0) if siglip else (scale,))
    total = sum(ours(*leaves, rows, tile) for rows in split_evenly(range(count), min(ranks, count)))
    torch.testing.assert_close(
        with_gradients(total, leaves), with_gradients(dense(*leaves), leaves), rtol=1e-8, atol=1e-9
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "scalars"), [(clip_loss, ClipLoss, [14.0]), (siglip_loss, SigLipLoss, [10.0, -10.0])]
)
def test_float32_equals_open_clip_over_several_default_tiles(ours, theirs, scalars):
    leaves = inputs(2100, scalars, torch.float32)
    for mine, expected in zip(
        with_gradients(ours(*leaves), leaves), with_gradients(theirs()(*leaves), leaves), strict=True
    ):
        assert (mine - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize(("loss", "scalars"), [(clip_loss, [14.0]), (siglip_loss, [10.0, -10.0])])
def test_memory_is_linear_in_the_batch(loss, scalars):
    def footprint(count):
        saved = []
        with (
            LargestTensor() as largest,
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t),
        ):
            loss(*inputs(count, scalars, torch.float32)).backward()
        return largest.elements, sum(saved)

    (largest, saved), (largest_doubled, saved_doubled) = footprint(2048), footprint(4096)
    assert largest_doubled == largest
    assert saved_doubled <= 2 * saved


@pytest.mark.parametrize(("loss", "scalars"), [(clip_loss, [14.0]), (siglip_loss, [10.0, -10.0])])
def test_a_nan_feature_is_not_hidden(loss, scalars):
    images, *rest = inputs(9, scalars)
    assert loss(images.detach().index_fill(0, torch.tensor(4), torch.nan), *rest, tile=2).isnan()


def dense_with_groups(groups, images, texts, scale, bias=None):
    logits, matches = scale * images @ texts.T, (groups[:, None] == groups).to(images.dtype)
    if bias is not None:
        return F.binary_cross_entropy_with_logits(logits + bias, matches, reduction="sum") / len(images)
    return sum(F.cross_entropy(each, matches / matches.sum(1, keepdim=True)) for each in (logits, logits.T)) / 2


@given(st.lists(st.integers(0, 7), min_size=1, max_size=30), st.integers(1, 4), st.integers(2, 9), st.booleans())
def test_the_pairs_of_a_group_are_positives_in_any_tiles_and_shares(numbers, ranks, tile, siglip):
    count, groups = len(numbers), torch.tensor(numbers) + 2**62  # too close for a float to tell apart
    ours, leaves = siglip_loss if siglip else clip_loss, inputs(count, (14.0, -10.0) if siglip else (14.0,))
    total = sum(ours(*leaves, rows, tile, groups) for rows in split_evenly(range(count), min(ranks, count)))
    expected = dense_with_groups(groups, *leaves)
    torch.testing.assert_close(with_gradients(total, leaves), with_gradients(expected, leaves), rtol=1e-8, atol=1e-9)


def test_the_shares_of_a_gpus_one_tile_add_up_to_open_clips_loss():
    leaves = inputs(11, (14.0,))
    total = sum(dense_clip_loss(*leaves, rows) for rows in split_evenly(range(11), 3))
    torch.testing.assert_close(with_gradients(total, leaves), with_gradients(ClipLoss()(*leaves), leaves))
