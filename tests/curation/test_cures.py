"""Messages that lead to `pack`, and out of it."""

import errno
import os

from clipmill.curation import packer
from tests.support.samples import pair, write_tar


def test_a_partly_sorted_tar_is_sent_to_pack(runs, cli, tmp_path):
    members = [(f"{key}.{kind}", data) for key, sample in map(pair, range(9)) for kind, data in sample.items()]
    tar = write_tar(tmp_path / "in" / "loose.tar", members[:4] + members[4::2] + members[5::2])
    assert "`clipmill pack` reads such a tar" in cli(*runs.words(train_data=tar), "--dry-run", fails=2)
    cli("pack", tar, "-o", tmp_path / "packed")
    assert cli(*runs.words(train_data=tmp_path / "packed"), "--dry-run", "--json")[0]["samples"] == 9


def test_a_full_disk_names_the_place_and_a_rerun_continues(cli, classes, tmp_path, monkeypatch):
    words = "pack", classes, "-o", tmp_path / "out", "--shard-size", 10, "--caption-template", "a {c}"
    write_shard = packer.write_shard

    def write_one(path, samples):
        if path.name != "00000000.tar":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_shard(path, samples)

    with monkeypatch.context() as patch:
        patch.setattr(packer, "write_shard", write_one)
        error = cli(*words, fails=1)
    assert f"{tmp_path / 'out'}: No space left on device" in error
    assert "the same command continues" in error
    first = (tmp_path / "out" / "00000000.tar").stat()
    cli(*words)
    assert len(list((tmp_path / "out").glob("*.tar"))) == 3
    assert (tmp_path / "out" / "00000000.tar").stat().st_mtime_ns == first.st_mtime_ns
