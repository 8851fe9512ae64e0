import base64
import secrets
import socket
import subprocess
import time

import pytest

from tests.support.gcs import GoogleBucket
from tests.support.proxy import Proxy, running
from tools.s3_server import free_port


@pytest.fixture
def proxy(bucket, monkeypatch):
    with Proxy(bucket.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def gcs(monkeypatch):
    with running(server := GoogleBucket()) as endpoint:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        yield server


@pytest.fixture(scope="session")
def _azurite():
    port, key = free_port(), base64.b64encode(b"dummy").decode()
    flags = ["--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence", "--silent"]
    flags += ["--disableTelemetry", "--skipApiVersionCheck"]
    with subprocess.Popen(["env", f"AZURITE_ACCOUNTS=test:{key}", "azurite-blob", *flags]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"AccountName=test;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/test"
        finally:
            server.kill()


class AzureContainer:
    def __init__(self, connection):
        from azure.storage.blob import BlobServiceClient

        self.url = f"az://test-{secrets.token_hex(6)}"
        self.client = BlobServiceClient.from_connection_string(connection).create_container(self.url[5:])

    def put(self, key, data):
        self.client.upload_blob(key, data, overwrite=True)
        return f"{self.url}/{key}"

    def get(self, key):
        return self.client.download_blob(key).readall()

    def delete(self, key):
        self.client.delete_blob(key)

    def keys(self, prefix=""):
        return [name.removeprefix(prefix) for name in self.client.list_blob_names(name_starts_with=prefix)]


@pytest.fixture
def azure(_azurite, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", _azurite)
    return AzureContainer(_azurite)


@pytest.fixture(params=["gcs", pytest.param("azure", marks=pytest.mark.azurite)])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(
    params=[
        "moto",
        pytest.param("minio", marks=pytest.mark.minio),
        "gcs",
        pytest.param("azure", marks=pytest.mark.azurite),
    ]
)
def store(request):
    """An empty bucket of each kind."""
    return request.getfixturevalue("bucket" if request.param in ("moto", "minio") else request.param)
