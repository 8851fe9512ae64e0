import pytest

from tests.support.naflex import mixed_shards, tiny_naflex, tiny_siglip2
from tests.support.runs import Runs


@pytest.fixture(scope="session")
def naflex(tmp_path_factory):
    return tiny_naflex(tmp_path_factory.mktemp("naflex"))


@pytest.fixture(scope="session")
def siglip2(tmp_path_factory):
    return tiny_siglip2(tmp_path_factory.mktemp("siglip2"))


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    return mixed_shards(tmp_path_factory.mktemp("mixed"))


@pytest.fixture
def runs(tmp_path, naflex, mixed):
    """Batches of 7, 14 and 26."""
    with Runs(tmp_path / "runs", naflex, mixed) as launcher:
        launcher.options |= {"global_batch_size": 7, "use_naflex": True, "naflex_seq_lens": [8, 15, 30]}
        launcher.options |= {"naflex_batch_divisor": 2}
        yield launcher
