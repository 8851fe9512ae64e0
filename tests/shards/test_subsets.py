from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmill.errors import InputError
from clipmill.shards import subsets
from clipmill.shards.index import ENTRY
from tests.support.pools import uid, uid_array

NUMBERS = st.lists(st.integers(0, 25), max_size=30)


def listed(path):
    return [text for chunk in subsets.read_subset(str(path)) for text in subsets.to_hex(chunk)]


@given(wanted=NUMBERS.filter(len), shards=st.lists(NUMBERS, max_size=3), chunk=st.integers(1, 40))
def test_matching_equals_counting(tmp_path_factory, wanted, shards, chunk):
    folder = tmp_path_factory.mktemp("subset")
    np.save(folder / "unsorted.npy", uid_array(wanted))
    remaining = Counter(wanted)
    with mock.patch.object(subsets, "CHUNK", chunk):
        matcher = subsets.SubsetMatcher(str(folder / "unsorted.npy"), folder)
        for numbers in shards:
            entries = np.zeros(len(numbers) + 1, ENTRY)  # the first has no uid, and must not pass for uid 0
            entries["uid"][1:], entries["has_uid"][1:] = subsets.from_hex(list(map(uid, numbers)), ""), True
            assert matcher.copies(entries).tolist() == [0] + [remaining.pop(number, 0) for number in numbers]
        assert matcher.write_missing(folder / "missing") == len(remaining)
        subsets.save_subset(folder / "saved.npy", matcher.uids)
    assert (folder / "missing").read_text().split() == sorted(map(uid, remaining))
    saved = np.load(folder / "saved.npy")
    assert saved.dtype == np.dtype("u8,u8")
    assert saved.tolist() == sorted(uid_array(wanted).tolist())


def test_the_forms_that_a_subset_may_take(tmp_path):
    pairs, texts = uid_array(range(5)), [uid(number) for number in range(5)]
    pairs.tofile(tmp_path / "headerless.bin")
    forms = [pairs, pairs.astype(">u8,>u8"), np.array(pairs.tolist(), "u8"), np.array(texts), np.array(texts, "S32")]
    for number, form in enumerate(forms):
        np.save(tmp_path / f"{number}.npy", form)
    assert [listed(path) for path in tmp_path.iterdir()] == [texts] * 6


def test_what_is_no_subset_is_refused(tmp_path):
    np.save(tmp_path / "floats.npy", np.zeros(4))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.save(tmp_path / "short.npy", np.array(["abc"]))
    np.save(tmp_path / "cut.npy", uid_array(range(99)))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-16])
    (tmp_path / "text").write_text("".join(f"{uid(number)}\n" for number in range(16)))
    for path in [*tmp_path.iterdir(), tmp_path / "absent.npy"]:
        with pytest.raises(InputError, match=path.name):
            listed(path)
