from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from clipmill.contracts import Ref
from clipmill.data.lane_sampler import LaneSampler
from clipmill.data.samplers import weighted_places
from clipmill.distributed import split_evenly

COUNTS = st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(any)
ORDERS = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 40),
        "lanes": st.integers(1, 20),
        "block": st.integers(1, 50),
        "seed": st.integers(0, 2**62),
    }
)


def sampler_of(*counts, factors=None, by_position=(), **order):
    shards = [None if number in by_position else np.array(own) for number, own in enumerate(counts)]
    return LaneSampler([sum(own) for own in counts], shards, factors, read_run=3, **order)


def first_records(sampler, batch_size, count):
    steps = range(-(-count // batch_size))
    return [record for step in steps for record in sampler.records(step, range(batch_size))][:count]


@given(st.lists(COUNTS, min_size=1, max_size=3), ORDERS, st.sets(st.integers(0, 2)))
def test_each_pass_has_every_sample_once(counts, order, by_position):
    size = sum(map(sum, counts))
    records = first_records(sampler_of(*counts, by_position=by_position, **order), order["batch_size"], 3 * size)
    for first in range(0, 3 * size, size):
        assert sorted(records[first : first + size]) == list(range(size))


@given(COUNTS, COUNTS, ORDERS, st.integers(0, 10**12), st.integers(1, 9))
def test_the_division_of_the_rows_and_the_steps_before_change_nothing(first, second, order, step, ranks):
    rows, used = range(order["batch_size"]), sampler_of(first, second, **order)
    first_records(used, len(rows), 200)
    parts = [sampler_of(first, second, **order).refs(step, own) for own in split_evenly(rows, ranks) if own]
    assert [ref for part in parts for ref in part] == used.refs(step, rows)


@given(COUNTS, COUNTS, ORDERS, st.sampled_from([0, 0.3, 2.5, 40]), st.integers(1, 3))
def test_a_weighted_source_has_its_share_and_its_samples_take_turns(first, second, order, factor, passes):
    sizes = [sum(first), sum(second)]
    places, sampler = weighted_places(sizes, [1, factor]), sampler_of(first, second, factors=[1, factor], **order)
    seen = Counter(first_records(sampler, order["batch_size"], passes * sum(places)))
    for records, share in zip((range(sizes[0]), range(sizes[0], sum(sizes))), places, strict=True):
        visits = [seen[record] for record in records]
        assert sum(visits) == passes * share
        assert max(visits) - min(visits) <= 1


@settings(max_examples=10)
@given(st.integers(2, 7), st.integers(30, 70), st.integers(0, 99))
def test_ranks_share_few_shards_and_keep_theirs_in_the_next_pass(ranks, batch_size, seed):
    sampler = sampler_of([batch_size] * 100, batch_size=batch_size, lanes=4 * ranks, block=150, seed=seed)

    def shards(steps, rows):
        return {record // batch_size for step in steps for record in sampler.records(step, rows)}

    own = [(shards(range(100), rows), shards(range(100, 200), rows)) for rows in split_evenly(range(batch_size), ranks)]
    assert sum(len(first) for first, _ in own) <= 100 + ranks - 1
    for first, second in own:
        assert first == second
    assert sampler.records(0, range(batch_size)) != sampler.records(100, range(batch_size))


def test_step_one_needs_few_shards_and_later_batches_mix_many():
    sampler = sampler_of([250] * 2000, batch_size=512, lanes=8, block=8192, seed=0)
    mixed = [len({record // 250 for record in sampler.records(step, range(512))}) for step in (0, 500, 977)]
    assert mixed[0] <= 16
    assert min(mixed[1:]) > 200


def test_a_substitute_is_from_the_same_shard_and_then_from_one_other():
    sampler = sampler_of([7], [10] * 50, batch_size=8, lanes=4, block=20, seed=0)
    tried = [[sampler.substitute(Ref(30 + seed % 7, seed), attempt).record for seed in range(20)] for attempt in (0, 8)]
    assert set(tried[0]) <= set(range(27, 37))
    assert len({(record - 7) // 10 for record in tried[1]}) == 1
    assert set(tried[1]).isdisjoint(range(27, 37))


def test_the_order_never_changes():
    """Stored runs go on in it."""
    sampler = sampler_of([5, 0, 9, 7, 4], [6], factors=[1, 2], by_position=[1], batch_size=10, lanes=4, block=6, seed=3)
    assert [sampler.records(step, range(10)) for step in (0, 7)] == [
        [3, 0, 25, 11, 6, 29, 12, 22, 15, 14],
        [11, 9, 26, 17, 14, 27, 0, 29, 3, 25],
    ]
