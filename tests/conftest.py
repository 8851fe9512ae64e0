import os

from tests.support.nowhere import NOWHERE

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL=NOWHERE,  # until a fixture has started a server
    STORAGE_EMULATOR_HOST=NOWHERE,
    NO_GCE_CHECK="true",
    NO_PROXY="127.0.0.1,localhost",
    no_proxy="127.0.0.1,localhost",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=NOWHERE,
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
)

import json
import logging
import shutil

import pytest
import torch
from hypothesis import settings

from clipmill.cli import main
from clipmill.terminal import log
from tests.support import warm  # noqa: F401
from tests.support.buckets import Bucket
from tests.support.runs import Runs
from tests.support.samples import labelled_folders, pair_shards, tiny_model
from tools.s3_server import s3_server

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    """A marker that CLIPMILL_REQUIRE names may not skip."""
    present = {"cuda": torch.cuda.is_available(), "minio": shutil.which("minio"), "slurm": os.getenv("SLURM_TEST_DIR")}
    present["netns"] = present["slurm"]  # with-slurm.sh runs as root, and keeps its mounts to itself
    present["azurite"] = shutil.which("azurite-blob")
    for name, found in present.items():
        if item.get_closest_marker(name) and not found:
            (pytest.fail if name in os.getenv("CLIPMILL_REQUIRE", "").split(",") else pytest.skip)(f"needs {name}")


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def logged():
    """The messages that clipmill logs in this process."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """100 pairs in 4 shards."""
    return pair_shards(tmp_path_factory.mktemp("shards"), 100, shard_size=30)


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    """23 images in 6 class folders."""
    return labelled_folders(tmp_path_factory.mktemp("classes"), 23)


@pytest.fixture(scope="session")
def _moto(tmp_path_factory):
    with s3_server("moto", tmp_path_factory.mktemp("moto")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def _minio(tmp_path_factory):
    with s3_server("minio", tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(request, monkeypatch):
    """An empty bucket: MinIO's in a test marked `minio`, otherwise moto's."""
    endpoint = request.getfixturevalue("_minio" if request.node.get_closest_marker("minio") else "_moto")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    return Bucket(endpoint)


@pytest.fixture
def runs(tmp_path, model, shards):
    """Launches a quick training job; every process that it started is gone afterwards."""
    with Runs(tmp_path / "runs", model, shards) as launcher:
        yield launcher


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns its JSON lines, or with `fails` its error."""

    def run(*words, fails=None):
        code = main(list(map(str, words)))
        output = capsys.readouterr()
        assert code == (fails or 0), output.err
        return output.err if fails else [json.loads(line) for line in output.out.splitlines() if line[:1] == "{"]

    return run
