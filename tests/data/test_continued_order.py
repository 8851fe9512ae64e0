from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from clipmill.config.course import DataOrder, Lanes
from clipmill.data import leftovers
from clipmill.data.continued_sampler import Shifted, sampler_after
from clipmill.data.lane_sampler import LaneSampler
from clipmill.data.samplers import ShuffleSampler, WeightedSampler, weighted_places
from clipmill.distributed import split_evenly
from clipmill.sources.records import Alone

SHARDS = st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(any)
POOLS = st.fixed_dictionaries({name: st.tuples(SHARDS, st.booleans()) for name in "abc"})
STAGES = st.fixed_dictionaries(
    {
        "ids": st.lists(st.sampled_from("abc"), min_size=1, unique=True),
        "factors": st.none() | st.lists(st.sampled_from([0.3, 1, 2.5]), min_size=3, max_size=3),
        "batch_size": st.integers(1, 14),
        "steps": st.integers(0, 6),
        "lanes": st.integers(1, 9),
        "block": st.integers(1, 20),
        "read_run": st.integers(1, 4),
        "seed": st.integers(0, 99),
    }
)


class Walk:
    """A run's stages over a pool, which maps each source to its shards' counts and whether it is read in lanes."""

    def __init__(self, pool):
        self.pool, self.orders, self.samples, self.seen = pool, [], 0, {name: [] for name in pool}

    def begin(self, ids, batch_size, factors=None, lanes=4, block=5, read_run=1, seed=0, steps=0):
        counts = {name: np.array(self.pool[name][0]) if self.pool[name][1] else None for name in ids}
        sizes, factors = [sum(self.pool[name][0]) for name in ids], factors and factors[: len(ids)]
        factors = factors if len(ids) > 1 else None
        in_lanes = any(self.pool[name][1] for name in ids)
        common = {"read_run": read_run, "seed": seed}
        own = Lanes(count=lanes, block=block, batch_size=batch_size) if in_lanes else None
        self.orders.append(
            DataOrder(first_sample=self.samples, ids=ids, sizes=sizes, factors=factors, lanes=own, **common)
        )
        if len(self.orders) > 1:
            self.make = lambda: sampler_after(self.orders, counts, batch_size, 0, Alone())
        elif in_lanes:
            shape = {"batch_size": batch_size, "lanes": lanes, "block": block}
            self.make = lambda: LaneSampler(sizes, list(counts.values()), factors, **shape, **common)
        elif factors:
            self.make = lambda: WeightedSampler(sizes, factors, batch_size, **common)
        else:
            self.make = lambda: ShuffleSampler(sum(sizes), batch_size, **common)
        self.sampler, self.rows, self.step = self.make(), range(batch_size), 0
        self.names = [(name, record) for name, size in zip(ids, sizes, strict=True) for record in range(size)]
        for _ in range(steps):
            self.take_a_step()

    def take_a_step(self):
        for ref in self.sampler.refs(self.step, self.rows):
            name, record = self.names[ref.record]
            self.seen[name].append(record)
        self.step, self.samples = self.step + 1, self.samples + len(self.rows)


@settings(max_examples=80)
@given(POOLS, st.lists(STAGES, min_size=2, max_size=4))
def test_through_any_changes_each_pass_of_a_source_has_every_sample_once(pool, stages):
    walk = Walk(pool)
    walk.begin(**stages[0] | {"factors": None})
    for stage in stages[1:]:
        walk.begin(**stage)
    for _ in range(60 // len(walk.rows)):
        walk.take_a_step()
    for name, seen in walk.seen.items():
        size = sum(pool[name][0])
        for first in range(0, len(seen), size):
            assert max(Counter(seen[first : first + size]).values()) == 1


@settings(max_examples=40)
@given(POOLS, STAGES, STAGES)
def test_what_a_weighted_mixture_has_left_uneven_is_evened_out(pool, first, second):
    """Within one of its passes such a mixture repeats some samples before others come, with or without a change."""
    walk = Walk(pool)
    walk.begin(**first | {"ids": ["a", "b"], "factors": first["factors"] or [2.5, 1]})
    order = walk.orders[0]
    places, size = weighted_places(order.sizes, order.factors), order.sizes[0]
    passes = -(-(-(-walk.samples // sum(places)) * places[0]) // size) + 1
    walk.begin(**second | {"ids": ["a"], "steps": 0})
    while len(walk.seen["a"]) < passes * size:
        walk.take_a_step()
    assert Counter(walk.seen["a"][: passes * size]) == dict.fromkeys(range(size), passes)


@settings(max_examples=30)
@given(POOLS, STAGES, STAGES, st.integers(0, 10**9), st.integers(1, 4))
def test_the_division_of_the_rows_and_the_steps_before_change_nothing(pool, first, second, far, ranks):
    walk = Walk(pool)
    walk.begin(**first)
    walk.begin(**second)
    for step in (0, far):
        parts = [walk.make().refs(step, rows) for rows in split_evenly(walk.rows, ranks) if rows]
        assert [ref for part in parts for ref in part] == walk.sampler.refs(step, walk.rows)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 9))
def test_another_batch_size_cuts_the_same_sequence_elsewhere(before, after, steps):
    whole = ShuffleSampler(50, 1000, 2, 7).refs(0, range(1000))
    shifted = Shifted(ShuffleSampler(50, after, 2, 7), after, steps * (before - after))
    refs = [ref for step in range(steps, steps + 4) for ref in shifted.refs(step, range(after))]
    assert refs == whole[steps * before :][: 4 * after]


def test_sources_get_their_new_shares_in_every_batch():
    walk = Walk({"a": ([50] * 40, True), "b": ([1000], False)})
    walk.begin(["a", "b"], 64, steps=3)
    walk.begin(["a", "b"], 100, factors=[1, 6], lanes=4)
    counts = [sum(ref.record >= 2000 for ref in walk.sampler.refs(step, walk.rows)) for step in range(40)]
    assert sum(counts) == 3000
    assert max(abs(count - 75) for count in counts) <= 4


def test_ranks_that_divide_the_search_of_a_long_pass_find_the_same():
    class Team:
        size = 3

        def __init__(self, rank, shares):
            self.rank, self.shares = rank, shares

        def on_all(self, action):
            self.shares.append(action())
            return self.shares

    sizes, shares = [150_000, 70_000], []
    sampler = ShuffleSampler(sum(sizes), 1, 1, 0)
    *_, (_, second) = [leftovers.indexed_leftovers(sampler, sizes, 1234, Team(rank, shares)) for rank in range(3)]
    rest = sampler.between(1234, sum(sizes))
    assert second.between(0, second.length).tolist() == (rest[rest >= sizes[0]] - sizes[0]).tolist()


def test_after_a_change_of_the_batch_size_the_lanes_still_need_few_shards():
    walk = Walk({"a": ([250] * 2000, True)})
    walk.begin(["a"], 512, lanes=8, block=1000, steps=41)
    walk.begin(["a"], 700, lanes=8, block=1000)
    for step in (0, 30, 300):
        assert len({ref.record // 250 for ref in walk.sampler.refs(step, walk.rows)}) <= 8 * (2 * 1000 // 250 + 2)


def test_the_order_never_changes():
    """Stored runs go on in it."""
    walk = Walk({"a": ([5, 0, 9, 7, 4], True), "b": ([6], False)})
    walk.begin(["a"], 5, steps=2)
    walk.begin(["b", "a"], 10, factors=[2, 1], seed=3)
    assert [[ref.record for ref in walk.sampler.refs(step, walk.rows)] for step in (0, 7)] == [
        [12, 5, 6, 2, 10, 20, 23, 25, 4, 30],
        [20, 21, 5, 25, 0, 26, 3, 13, 19, 18],
    ]
