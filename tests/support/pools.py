"""Small DataComp pools, and reading shards back with `tarfile`."""

import hashlib
import json
import tarfile

import numpy as np

from tests.support.samples import pair, write_tar


def uid(number):
    """Some end or begin with zero bytes, which NumPy's strings like to drop."""
    digits = hashlib.md5(str(number).encode()).hexdigest()
    return {0: "0" * 32, 1: digits[:28] + "0000", 2: "0000" + digits[4:]}.get(number, digits)


def pool_members(number, extra=None):
    return pair(number)[1] | {"json": json.dumps({"uid": uid(number), **(extra or {})}).encode()}


def make_pool(folder, count, shard_size=10, members=pool_members):
    """As img2dataset writes them, with a PAX record before each member."""
    for shard, first in enumerate(range(0, count, shard_size)):
        numbers = range(first, min(count, first + shard_size))
        files = [(f"{n:012}.{name}", data) for n in numbers for name, data in members(n).items()]
        write_tar(folder / f"{shard:08}.tar", files, mtime=1.5)
    return folder


def uid_array(numbers):
    return np.array([(int(uid(n)[:16], 16), int(uid(n)[16:], 16)) for n in numbers], "u8,u8")


def save_uids(path, numbers):
    np.save(path, np.sort(uid_array(numbers)))
    return path


def read_back(folder):
    """For each shard, its samples' members by key."""
    shards = []
    for path in sorted(folder.glob("*.tar")):
        samples = {}
        with tarfile.open(path) as archive:
            for member in archive:
                key, _, extension = member.name.partition(".")
                samples.setdefault(key, {})[extension] = archive.extractfile(member).read()
        shards.append(samples)
    return shards


def samples_in(folder):
    return {key: members for shard in read_back(folder) for key, members in shard.items()}


def all_bytes(folder):
    """Every file but `meta.json`, which records the command line and a time."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "meta.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def rejected(folder):
    return [json.loads(line) for line in (folder / "rejected.jsonl").read_text().splitlines()]


def img2dataset_pool(folder, count, shard_size=10, members=pool_members, stats=True):
    """With a Parquet file for each shard, which also lists a failed download, and a stats file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    make_pool(folder, count, shard_size, members)
    for shard, first in enumerate(range(0, count, shard_size)):
        numbers = range(first, min(count, first + shard_size))
        rows = [{"key": f"{n:012}", "uid": uid(n), "status": "success"} for n in numbers]
        rows.insert(1, {"key": "failed", "uid": uid(-1 - shard), "status": "failed_to_download"})
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{shard:08}.parquet")
        if stats:
            (folder / f"{shard:08}_stats.json").write_text(json.dumps({"count": len(rows), "successes": len(numbers)}))
    return folder
