import random
import sys

import google.auth
import pytest
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError
from google.cloud.storage import Client

from clipmill.errors import ClipmillError, InputError
from clipmill.liveness import Counter, counted_in
from clipmill.parallel import map_in_order
from clipmill.storage import files
from clipmill.storage.service import ChangedError
from clipmill.storage.urls import Url

DATA = random.Random(0).randbytes(700_000)


def test_objects_are_written_listed_read_and_deleted(cloud):
    folder = Url(cloud.url) / "a b+ü"
    contents = {f"{number}.bin": DATA[:number] for number in range(7)} | {"large": DATA * 13, "sub/inner": DATA}
    for name, data in contents.items():
        with files.publish(folder / name) as file:
            file.write(data)
    assert {name: cloud.get(f"a b+ü/{name}") for name in cloud.keys("a b+ü/")} == contents
    assert {name: (folder / name).read_bytes() for name in contents} == contents
    assert [entry.name for entry in files.entries_of(folder)] == [*list(contents)[:-1], "sub"]
    assert files.read_ranges(folder / "sub/inner", [(5, 9), (699_990, 800_000)]) == [DATA[5:9], DATA[-10:]]
    assert not (folder / "absent").exists()
    (folder / "absent").unlink()
    files.remove_tree(folder)
    assert cloud.keys() == []


def test_an_object_that_is_replaced_is_noticed(cloud):
    url = cloud.put("file", DATA)
    before = files.status_of(url)
    cloud.put("file", DATA[::-1])
    with pytest.raises(ChangedError):
        files.read_ranges(url, [(0, 10)], before)


def test_an_object_that_is_replaced_before_its_first_byte_is_read_anew(gcs):
    def replace_once(method, path, headers):
        if "alt=media" in path and gcs.get("file") == b"old":
            gcs.put("file", b"newer")

    gcs.interfere = replace_once
    assert Url(gcs.put("file", b"old")).read_bytes() == b"newer"


@pytest.mark.timeout(20)
def test_throttling_is_retried_and_an_outage_is_never_an_absence(gcs, monkeypatch):
    url, refusals = Url(gcs.put("file", DATA)), [429, 503, None, 500]
    gcs.interfere = lambda method, path, headers: refusals.pop(0) if refusals and "/o/" in path else None
    assert url.read_bytes() == DATA
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "0.1")
    gcs.interfere = lambda *_: 503
    with pytest.raises(ClipmillError, match="has failed for"):
        url.exists()


def test_an_upload_shows_progress_before_it_ends(gcs):
    """Or `--rank-timeout` would end the save of a large checkpoint."""
    progress, seen = Counter(), []
    gcs.interfere = lambda method, path, headers: seen.append(progress.value) if "/upload/" in path else None
    with counted_in(progress), files.publish(Url(gcs.url) / "file") as file:
        file.write(DATA * 13)
    assert seen[-1] > seen[0]


class Tokens(Credentials):
    issued = 0
    failures = 0

    def refresh(self, request):
        if Tokens.failures:
            Tokens.failures -= 1
            raise RefreshError("the token endpoint is down")
        Tokens.issued += 1
        self.token = f"token-{Tokens.issued}"


def test_googles_token_is_shared_with_forks_and_its_refresh_is_retried(gcs, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", gcs.endpoint)
    monkeypatch.setattr(google.auth, "default", lambda: (Tokens(), "project"))
    assert Client(project=None, credentials=Tokens()).api_endpoint == gcs.endpoint  # before any request
    url, seen = Url(gcs.put("file", b"data")), set()
    gcs.interfere = lambda method, path, headers: seen.add(headers["Authorization"]) if "/o/" in path else 404
    url.read_bytes()
    seen.clear()
    issued = Tokens.issued
    assert list(map_in_order(lambda _: (url.read_bytes(), Tokens.issued), range(2), 2)) == [(b"data", issued)] * 2

    [expired], Tokens.failures = seen, 2
    gcs.interfere = lambda method, path, headers: 401 if headers["Authorization"] == expired else None
    assert url.read_bytes() == b"data"


@pytest.mark.parametrize(("scheme", "module", "extra"), [("gs", "gcs", "gs"), ("az", "azure_blobs", "azure")])
def test_a_missing_extra_is_named(gcs, monkeypatch, scheme, module, extra):
    monkeypatch.delitem(sys.modules, f"clipmill.storage.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "google.auth" if scheme == "gs" else "azure.core", None)
    with pytest.raises(InputError, match=rf"\[{extra}\] extra"):
        Url(f"{scheme}://bucket/file").exists()


@pytest.mark.slow
def test_a_run_reads_saves_and_resumes_in_the_cloud(cloud, runs, shards):
    for path in sorted(shards.rglob("*"), key=lambda path: (path.suffix != ".tar", path)):
        if path.is_file():
            cloud.put(f"data/{path.relative_to(shards)}", path.read_bytes())
    options = {"max_steps": 4, "data_order": "indexed", "read_run": 1}
    runs.train("local", **options)
    options |= {"train_data": f"{cloud.url}/data", "output_dir": f"{cloud.url}/runs"}
    assert runs.train(**options, stop_after_step=2, workers=2).step == 2
    assert runs.train(**options).finished
    assert ".lock" not in cloud.keys("runs/run/")
    for key in cloud.keys("runs/"):
        (runs.output_dir / key).parent.mkdir(parents=True, exist_ok=True)
        (runs.output_dir / key).write_bytes(cloud.get(f"runs/{key}"))
    assert len(runs.lines(file="launches.jsonl")) > len(runs.lines("local", "launches.jsonl"))
    runs.assert_same_bits("local", "run")
