"""The plain tar inside a compressed file, or in the output of a command."""

import bz2
import gzip
import io
import lzma
import subprocess
import tarfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager

from clipmill.errors import ClipmillError, InputError
from clipmill.shards.patterns import PIPE
from clipmill.storage.files import open_stream
from clipmill.storage.service import Status

_GZIP, _XZ, _ZSTD = b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"
_BZIP2 = tuple(b"BZh%d1AY" % level for level in range(1, 10))
_PLAIN_CHUNK_BYTES = 1 << 20
_UNPACKED_CHUNK_BYTES = 1 << 14  # what damage costs at most, beyond its own place
_DAMAGE_MARK = b"damaged"

Peekable = io.BufferedReader | gzip.GzipFile | lzma.LZMAFile | bz2.BZ2File


def is_compressed(opening: bytes) -> bool:
    return opening.startswith((_GZIP, _XZ, _ZSTD, *_BZIP2))


def open_stored(shard: str, like: Status | None = None) -> AbstractContextManager[io.BufferedReader]:
    return _output_of(shard) if shard.startswith(PIPE) else open_stream(shard, like)


def decompressed(file: io.BufferedReader, shard: str) -> Peekable:
    opening = file.peek(8)
    if opening.startswith(_ZSTD):
        raise InputError(f"{shard} is compressed with zstd. Read it by a command: 'pipe:zstd -dc FILE'.")
    if opening.startswith(_GZIP):
        return gzip.open(file)
    if opening.startswith(_XZ):
        return lzma.open(file)
    return bz2.open(file) if opening.startswith(_BZIP2) else file


def plain_chunks(shard: str, like: Status | None = None) -> Generator[bytes, None, None]:
    """A damaged archive gives what can be unpacked, and then bytes with which no tar can end."""
    try:
        with open_stored(shard, like) as stored:
            file = decompressed(stored, shard)
            while chunk := file.read(_PLAIN_CHUNK_BYTES if file is stored else _UNPACKED_CHUNK_BYTES):
                yield chunk
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno is not None:  # no fault of the shard's
            raise
        yield _DAMAGE_MARK


@contextmanager
def _output_of(shard: str) -> Iterator[io.BufferedReader]:
    """A failed command is a fault of the storage, and never counts as a damaged shard."""
    command = shard.removeprefix(PIPE)
    with subprocess.Popen(command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert isinstance(process.stdout, io.BufferedReader)
        try:
            yield process.stdout
        except (tarfile.TarError, EOFError):
            if process.stdout.read(1) or not process.wait():
                raise
        except BaseException:
            process.kill()
            raise
        if process.wait():
            raise ClipmillError(f"`{command}` failed with exit code {process.returncode}.")
