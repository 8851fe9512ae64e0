import random

import pytest

from clipmill.storage import row_reader
from clipmill.storage.node_cache import NodeCache
from clipmill.storage.row_reader import Row, RowReader
from tests.support.proxy import Proxy

SIZE, ROWS, BLOCK_ROWS = 10, 19_950, 100
CONTENTS = random.Random(0).randbytes(SIZE * ROWS)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(row_reader, "_BLOCK_BYTES", SIZE * BLOCK_ROWS)
    monkeypatch.setattr(row_reader, "_BRIDGED_BYTES", SIZE * 2)


def check_reads(file, batches, cache):
    reader = RowReader(SIZE, cache, "1")
    for numbers in batches:
        assert reader.read([Row(file, n) for n in numbers]) == [CONTENTS[SIZE * n : SIZE * (n + 1)] for n in numbers]


def test_rows_of_a_local_file_come_in_the_order_asked_for(tmp_path):
    (tmp_path / "rows").write_bytes(CONTENTS)
    draws = random.Random(1)
    batches = [draws.choices(range(ROWS - 250, ROWS + 5), k=count) for count in range(60)]
    check_reads(str(tmp_path / "rows"), batches, NodeCache(str(tmp_path), None))


@pytest.mark.parametrize(
    ("numbers", "cached_blocks", "most_requests", "most_rows"),
    [
        (random.Random(2).sample(range(ROWS - 250, ROWS), 250), 40, 3 * 3, 270),
        (random.Random(3).sample(range(ROWS), 40), 40, 40, 40),
        (range(1000, 1020, 2), 40, 2, 20),
        (range(0, 50, 5), 0.5, 10, 10),
    ],
    ids=["shuffled within a region", "scattered", "neighbours", "no room"],
)
def test_requests_follow_how_the_rows_lie(
    numbers, cached_blocks, most_requests, most_rows, bucket, tmp_path, monkeypatch
):
    url, cache = bucket.put("rows", CONTENTS), NodeCache(str(tmp_path), cached_blocks * SIZE * BLOCK_ROWS / 1e9)
    with Proxy(bucket.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        check_reads(url, [numbers[first : first + 5] for first in range(0, len(numbers), 5)], cache)
    sizes = [size for method, _, _, size in proxy.requests if method == "GET"]
    assert len(sizes) <= most_requests
    assert sum(sizes) <= most_rows * SIZE
