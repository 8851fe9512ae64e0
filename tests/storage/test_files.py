import os

import pytest

from clipmill.storage.files import publish, publish_link
from clipmill.storage.journal import Journal


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyError), publish(tmp_path / "a") as file:
        file.write(b"new")
        raise KeyError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_data_is_on_disk_before_it_has_its_name(tmp_path, monkeypatch):
    named_at_sync = []
    monkeypatch.setattr(os, "fsync", lambda _: named_at_sync.append((tmp_path / "a").exists()))
    with publish(tmp_path / "a") as file:
        file.write(b"new")
    assert named_at_sync == [False, True]  # the file, then its folder


def test_a_link_becomes_a_copy_where_links_do_not_exist(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    (tmp_path / "a").write_text("weights")
    publish_link(tmp_path / "b", tmp_path / "a")
    assert (tmp_path / "b").read_text() == "weights"
    assert not (tmp_path / "b").is_symlink()


def test_a_journal_rewinds_past_a_torn_line(tmp_path):
    journal = Journal(tmp_path / "metrics.jsonl")
    for step, loss in enumerate([1.0, float("nan"), 3.0], start=1):
        journal.append(step, {"loss": loss})
    with open(journal.path, "a") as file:
        file.write('{"step": 4, "lo')
    journal.rewind_to(2)
    assert journal.path.read_text() == '{"step": 1, "loss": 1.0}\n{"step": 2, "loss": null}\n'
