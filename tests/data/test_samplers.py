from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmill.data.samplers import ShuffleSampler, WeightedSampler
from clipmill.distributed import split_evenly

SEEDS = st.integers(0, 2**40)


def stream(plan, count):
    return [ref.record for ref in plan.refs(0, range(count))]


@given(size=st.integers(1, 400), run=st.integers(1, 40), seed=SEEDS)
def test_each_pass_holds_every_sample_once(size, run, seed):
    records = stream(ShuffleSampler(size, 7, run, seed), 2 * size + size // 2)
    assert sorted(records[:size]) == sorted(records[size : 2 * size]) == list(range(size))
    assert set(Counter(records).values()) <= {2, 3}


@given(batch=st.integers(1, 40), parts=st.integers(1, 9), step=st.integers(0, 10**9), weighted=st.booleans())
def test_ranks_only_divide_the_batch(batch, parts, step, weighted):
    plan = WeightedSampler([50, 31], [1, 2.5], batch, 4, 0) if weighted else ShuffleSampler(81, batch, 4, 0)
    whole = plan.refs(step, range(batch))
    assert [ref for rows in split_evenly(range(batch), parts) for ref in plan.refs(step, rows)] == whole
    assert plan.refs(step + 1, range(batch)) == plan.refs(step, range(2 * batch))[batch:]


def test_one_seed_gives_one_order_and_each_pass_another():
    first, again, other = (ShuffleSampler(500, 10, 1, seed).refs(0, range(1000)) for seed in (0, 0, 1))
    assert first == again
    assert sum(a.record == b.record for a, b in zip(first, other, strict=True)) < 12
    assert sum(a.record == b.record for a, b in zip(first[:500], first[500:], strict=True)) < 12
    assert len({ref.seed for ref in first + other}) == 2000


def test_class_sorted_input_is_as_mixed_as_under_a_uniform_shuffle():
    def chi_squared(order):
        counts = np.stack([np.bincount(batch // 6400, minlength=10) for batch in np.reshape(order, (-1, 64))])
        return ((counts - 6.4) ** 2 / 6.4).sum(axis=1).mean()

    uniform = chi_squared(np.random.default_rng(0).permutation(64_000))
    assert chi_squared(stream(ShuffleSampler(64_000, 64, 1, 0), 64_000)) == pytest.approx(uniform, rel=0.07)


@pytest.mark.parametrize(
    "plan", [ShuffleSampler(10**6, 4096, 32, 0), WeightedSampler([10**6, 999], [1, 300], 4096, 32, 0)]
)
def test_runs_are_neighbours(plan):
    breaks = np.count_nonzero(np.diff(stream(plan, 4096)) != 1)
    assert 120 <= breaks <= 4096 // 15


@given(
    st.lists(st.tuples(st.integers(20, 90), st.sampled_from([0, 0.3, 1, 4])), min_size=1, max_size=3), st.integers(1, 8)
)
def test_sources_get_their_shares_and_their_samples_take_turns(sources, run):
    sizes, factors = zip(*sources, (50, 1), strict=True)
    plan = WeightedSampler(sizes, factors, 8, run, 0)
    total = 5 * sum(plan.places)
    seen = np.bincount(stream(plan, total), minlength=sum(sizes))
    for own, size, factor in zip(np.split(seen, np.cumsum(sizes)[:-1]), sizes, factors, strict=True):
        assert own.sum() / total == pytest.approx(size * factor / np.dot(sizes, factors), abs=0.015)
        assert own.max() - own.min() <= 1


def test_a_substitute_comes_from_the_same_source():
    plan = WeightedSampler([10, 1000], [100, 1], 64, 1, 0)
    for ref in plan.refs(0, range(64)):
        assert {plan.substitute(ref, attempt).record < 10 for attempt in range(5)} == {ref.record < 10}


def test_the_last_step_of_the_largest_pool_needs_no_earlier_one():
    refs = ShuffleSampler(12_800_000_000, 90_112, 32, 0).refs(142_044, range(90_024, 90_112))
    assert len({ref.record for ref in refs}) == 88
    assert max(ref.record for ref in refs) < 12_800_000_000
