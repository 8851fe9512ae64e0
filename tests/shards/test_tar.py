import io
import re
import subprocess
import tarfile

import pytest
import webdataset
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from clipmill.shards.index import build_index, cached_index
from clipmill.shards.tar import DamagedTarError, group_samples, parse_samples, read_members
from clipmill.shards.writer import write_shard
from clipmill.storage.files import status_of
from tests.support.samples import pair_shards, tar_bytes, write_tar

KEYS = st.lists(st.text("abcü語 -", min_size=1, max_size=60), min_size=1, max_size=3).map("/".join)
MEMBERS = st.dictionaries(st.sampled_from(["jpg", "txt", "seg.png"]), st.binary(max_size=1100), min_size=1)
SAMPLES = st.dictionaries(KEYS, MEMBERS, max_size=4)
FORMATS = st.sampled_from([(tarfile.PAX_FORMAT, 0), (tarfile.PAX_FORMAT, 1.5), (tarfile.GNU_FORMAT, 0)])


def archive_of(samples, style):
    return tar_bytes(
        [(f"{key}.{name}", data) for key, parts in samples.items() for name, data in parts.items()], *style
    )


def digest(path):
    return build_index(str(path), None).summary.digest


def walk(data):
    return read_members(lambda offset, size: data[offset : offset + size], len(data))


def samples_before_damage(data):
    found = []
    with pytest.raises(DamagedTarError):
        for sample in group_samples(walk(data)):
            found += parse_samples(data[sample[0].header_start : sample[-1].end])
    return found


@given(SAMPLES, FORMATS)
def test_members_are_where_tarfile_finds_them(samples, style):
    data = archive_of(samples, style)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [(m.name, m.offset, m.offset_data, m.size) for m in archive]
    assert [(f"{m.key}.{m.extension}", m.header_start, m.data_start, m.size) for m in walk(data)] == expected
    assert parse_samples(data) == list(samples.items())


@given(SAMPLES.filter(len), FORMATS, st.floats(0, 1))
def test_a_cut_at_any_byte_is_noticed_and_gives_only_whole_samples(samples, style, where):
    data = archive_of(samples, style)
    members = list(walk(data))
    for cut in {int(where * (members[-1].end + 511)), *(member.end for member in members)}:
        found = samples_before_damage(data[:cut])
        assert found == list(samples.items())[: len(found)]
        assert len(found) >= sum(sample[-1].end <= cut for sample in group_samples(members)) - 1


@given(position=st.integers(0, 511), change=st.integers(1, 255))
def test_a_changed_header_byte_is_noticed(position, change):
    data = bytearray(tar_bytes([("a.txt", b"1"), ("b.txt", b"2"), ("c.txt", b"3")]))
    data[2048 + (position if position not in range(148, 156) else 0)] ^= change
    assert samples_before_damage(bytes(data)) == [("a", {"txt": b"1"})]


def test_a_hole_or_a_second_archive_is_not_taken_for_the_end():
    one = tar_bytes([("a.txt", b"1"), ("b.txt", b"2")])
    with pytest.raises(DamagedTarError, match="end mark or a hole at byte 2,048"):
        list(walk(one + one))


@given(SAMPLES)
def test_we_write_the_bytes_that_tarfile_does_and_the_index_that_a_scan_gives(tmp_path_factory, samples):
    samples = {key.replace(" ", "-"): members for key, members in samples.items()}
    folder = tmp_path_factory.mktemp("written")
    facts = write_shard(folder / "0.tar", samples.items())
    data = (folder / "0.tar").read_bytes()
    assert archive_of(samples, (tarfile.PAX_FORMAT, 0)).rstrip(b"\0") == data.rstrip(b"\0")
    assert facts[:4] == ("0.tar", len(samples), len(data), xxhash.xxh3_128_hexdigest(data))
    written, scanned = (
        cached_index(shard := str(folder / "0.tar"), None, status_of(shard)),
        build_index(shard, str(folder / "c")),
    )
    assert written.summary == scanned.summary
    assert written.entries().tolist() == scanned.entries().tolist()


def test_written_keys_are_safe_to_extract_and_distinct(tmp_path):
    keys = ["../../etc/cron", "/root/x", "a.b", "a_b", "a_b", "__x__", "..", "C:\\x"]
    write_shard(tmp_path / "0.tar", [(key, {"txt": b"x"}) for key in keys])
    with tarfile.open(tmp_path / "0.tar") as archive:
        names = archive.getnames()
    for name in names:
        assert re.fullmatch(r"[a-zA-Z][\w-]*\.txt", name)
    assert len(set(names)) == len(keys)


def test_grouping_rules():
    names = ["./d/a.JPG", "./d/._a.txt", "./d/a.txt", "__meta__/x.json", "b.c.jpg", "b.txt", "b.txt", ".DS_Store"]
    samples = parse_samples(tar_bytes([(name, b"x") for name in names]))
    assert [(key, list(members)) for key, members in samples] == [
        ("./d/a", ["jpg", "txt"]),
        ("b", ["c.jpg", "txt"]),
        ("b", ["txt"]),
    ]


@pytest.mark.parametrize("style", ["gnu", "posix", "ustar"])
def test_archives_of_the_tar_program(tmp_path, style):
    folder = tmp_path / "data" / ("long" * 22)
    folder.mkdir(parents=True)
    for name in ("a" * 40 + ".jpg", "a" * 40 + ".txt"):
        (folder / name).write_text(name[-3:])
    (folder / "link.jpg").symlink_to("elsewhere")
    data = subprocess.check_output(["tar", "-c", f"--format={style}", "--sort=name", "data"], cwd=tmp_path)
    assert parse_samples(data) == [(f"data/{folder.name}/{'a' * 40}", {"jpg": b"jpg", "txt": b"txt"})]


def test_webdataset_and_we_read_each_others_shards(tmp_path):
    ours = pair_shards(tmp_path, 7) / "00000.tar"
    with open(ours, "rb") as stream:
        members = webdataset.tariterators.tar_file_expander([{"url": str(ours), "stream": stream}])
        samples = [{k: s[k] for k in ("__key__", "jpg", "txt")} for s in webdataset.tariterators.group_by_keys(members)]
    with webdataset.TarWriter(str(tmp_path / "theirs.tar")) as writer:
        for sample in samples:
            writer.write(sample)
    assert len(samples) == 7
    assert parse_samples((tmp_path / "theirs.tar").read_bytes()) == parse_samples(ours.read_bytes())
    assert digest(tmp_path / "theirs.tar") == digest(ours)


def test_an_edited_caption_of_the_same_length_changes_the_digest(tmp_path):
    cat, dog = (write_tar(tmp_path / f"{word}.tar", [("0.txt", word.encode())]) for word in ("cat", "dog"))
    assert digest(cat) != digest(dog)
