import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from timm.data.naflex_dataset import calculate_naflex_batch_size

from clipmill.config.layers import merge_layers
from clipmill.config.naflex import naflex_schedule
from clipmill.config.resolve import resolve
from clipmill.data.continued_sampler import Shifted
from clipmill.data.samplers import ShuffleSampler
from clipmill.distributed import split_evenly
from clipmill.errors import InputError
from clipmill.schedules import BatchSizes, Cadence

batch_sizes = st.builds(
    lambda pairs, seed: BatchSizes(*map(tuple, zip(*pairs, strict=True)), seed),
    st.lists(st.tuples(st.integers(3, 40), st.floats(0.01, 5)), min_size=1, max_size=4),
    st.integers(0, 3),
)


def resolved(**options):
    return resolve(merge_layers(("", {"train_data": "data", "use_naflex": True} | options)))


@given(batch_sizes, st.integers(0, 9000))
def test_the_samples_so_far_are_the_sum_of_the_batches(sizes, steps):
    seen = sum(map(sizes, range(steps)))
    assert sizes.samples_in(steps) == seen
    assert sizes.steps_within(seen) == steps
    assert sizes.steps_within(seen + sizes(steps) - 1) == steps


@given(batch_sizes, st.integers(1, 9), st.integers(1, 3), st.integers(0, 50))
def test_steps_cut_one_order_into_batches_on_any_number_of_ranks(sizes, own_size, ranks, offset):
    sampler = Shifted(ShuffleSampler(70, own_size, 1, 0), own_size, offset, sizes)
    shares = ((step, rows) for step in range(6) for rows in split_evenly(range(sizes(step)), ranks))
    refs = [ref for step, rows in shares for ref in sampler.refs(step, rows)]
    assert refs == ShuffleSampler(70, 1, 1, 0).refs(offset, range(sizes.samples_in(6)))


@given(batch_sizes, st.integers(1, 200))
def test_an_epoch_ends_with_the_last_step_that_fits_in_it(sizes, epoch):
    seen = list(itertools.accumulate(map(sizes, range(41)), initial=0))
    ends = {step for step in range(40) if any(n % epoch == 0 for n in range(seen[step], seen[step + 1]))}
    assert {step for step in range(40) if Cadence(epoch, sizes).is_due(step)} == ends


def test_lengths_and_patch_sizes_follow_their_weights_independently():
    options = {"naflex_seq_lens": [64, 16, 32], "naflex_seq_len_probs": [3, 1, 0], "naflex_patch_sizes": [8, 16]}
    schedule = naflex_schedule(resolved(global_batch_size=8, **options))
    shares = {shape: count / 20_000 for shape, count in Counter(map(schedule.shape, range(20_000))).items()}
    assert shares == pytest.approx({(64, 8): 3 / 8, (64, 16): 3 / 8, (16, 8): 1 / 8, (16, 16): 1 / 8}, abs=0.01)


def test_the_default_batch_sizes_are_open_clips():
    schedule = naflex_schedule(resolved(global_batch_size=64))
    theirs = [calculate_naflex_batch_size(64 * 1024, length, divisor=8) for length in schedule.seq_lens]
    assert list(schedule.batch_sizes.sizes) == theirs


def test_the_draws_that_stored_runs_depend_on_stay_the_same():
    schedule = naflex_schedule(resolved(global_batch_size=64, naflex_patch_sizes=[16, 32]))
    assert [tuple(schedule.shape(step)) for step in (0, 1, 2, 3, 5000)] == [
        (256, 32),
        (576, 16),
        (784, 32),
        (128, 16),
        (1024, 16),
    ]
    assert schedule.batch_sizes.samples_in(10_000) == 2_062_304


def test_tokens_in_a_forward_pass_set_the_batch_size():
    assert resolved(naflex_max_tokens_per_batch=16384, naflex_seq_lens=[256, 576]).batch_size == 28


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"naflex_seq_len_probs": [1, 2]}, "5 number"),
        ({"naflex_patch_sizes": [8], "naflex_patch_size_probs": [0]}, "not all zero"),
        ({"naflex_max_tokens_per_batch": 1000}, "less than one image"),
        ({"naflex_num_train_image_tokens": 9, "train_num_samples": 9}, "not both"),
        ({"use_naflex": False, "naflex_loss_scale": "sqrt"}, "without --use-naflex"),
        ({"naflex_max_text_tokens": 9}, "lacks GenLIP"),
        ({"naflex_pad_multiple": 9}, "lacks audio"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        resolved(**options)
