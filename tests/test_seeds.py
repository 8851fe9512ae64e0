import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from clipmill.seeds import derive_seed, permute


def shuffled(values, size, key):
    return permute(np.array(values, np.uint64), size, np.full(len(values), key, np.uint64)).tolist()


@given(size=st.integers(1, 3000), key=st.integers(0, 2**64 - 1))
def test_permute_is_a_bijection(size, key):
    assert sorted(shuffled(range(size), size, key)) == list(range(size))


def test_permute_needs_no_table_for_billions():
    values = shuffled(range(10_000), 12_800_000_000, 1)
    assert len(set(values)) == 10_000
    assert np.histogram(values, bins=10, range=(0, 12_800_000_000))[0].min() > 900


def test_every_place_is_equally_likely_in_a_small_set():
    keys = np.array([derive_seed(number) for number in range(14_000)], np.uint64)
    counts = np.bincount(permute(np.zeros_like(keys), 7, keys).astype(int))
    assert counts.min() > 1850
    assert counts.max() < 2150
