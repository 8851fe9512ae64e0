import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clipmill.config.train_config import TrainConfig
from clipmill.data.training_data import open_training_data
from clipmill.errors import InputError
from clipmill.sources.records import Alone
from tests.support.hub import REPOSITORY, TOKEN, serve_data_set
from tests.support.samples import caption, pair, pair_shards

ADDRESS = f"hf://datasets/{REPOSITORY}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The data set's folder."""
    (folder := tmp_path / "repository").mkdir()
    with serve_data_set(folder) as endpoint:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield folder


def pairs(data, **options):
    source = open_training_data(TrainConfig(train_data=data, workers=0, **options), Alone()).source
    return [(record.image, record.members["txt"]) for record in source.read(range(len(source)))]


def expected(count):
    return [(pair(number)[1]["jpg"], caption(number).encode()) for number in range(count)]


@pytest.mark.parametrize("path", ["", "/my data", "@v1/my data/*.tar", "/my data/{00000..00002}.tar"])
def test_tars_are_read_in_either_order(hub, path):
    pair_shards(hub / "my data", 12, shard_size=5)
    assert pairs(ADDRESS + path) == expected(12)
    assert pairs(ADDRESS + path, data_order="indexed") == expected(12)


def test_a_parquet_file_with_embedded_pictures(hub):
    rows = [{"image": {"bytes": image, "path": None}, "caption": text.decode()} for image, text in expected(9)]
    pq.write_table(pa.Table.from_pylist(rows), hub / "train.parquet", row_group_size=4)
    assert pairs(f"{ADDRESS}/train.parquet") == expected(9)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/owner/other/*.tar", "hf auth login"),
        (f"{ADDRESS}@v2", "name and revision"),
        ("hf://owner/model/x.tar", "Write hf://datasets/OWNER/NAME"),
        (f"{ADDRESS}/nothing", "No tar shards"),
    ],
)
def test_a_wrong_address_is_named(hub, address, message):
    with pytest.raises(InputError, match=message):
        pairs(address)
