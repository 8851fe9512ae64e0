from pathlib import Path

from clipmill.shards.subset_match import SubsetMatch


def test_a_stored_subset_match_opens():
    """Of the uids 1, 4, 4 and 9 in two shards, which have the uids 0 to 2 and 3 to 5."""
    match = SubsetMatch(Path(__file__).parent / "caches" / "subset-2-match")
    assert [match.copies(shard).tolist() for shard in (0, 1)] == [[0, 1, 0], [0, 2, 0]]
    assert match.rows["kept"].tolist() == [1, 2]
    assert match.missing == 1
