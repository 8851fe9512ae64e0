from dataclasses import dataclass

from clipmill.config.arguments import Data, PathName, public_function
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import with_absolute_paths
from clipmill.options.data import READING_OPTIONS
from clipmill.options.paths import absolute
from clipmill.options.values import Count, PositiveCount
from clipmill.parallel import usable_cores
from clipmill.storage.journal import REJECTED
from clipmill.storage.urls import Place, place_of

PACK_OPTIONS = (*READING_OPTIONS, "seed", "subset")


@dataclass(frozen=True)
class PackResult:
    """A finished folder of shards."""

    folder: Place
    samples: int
    shards: int
    rejected: int  # rows or files that were left out, which `rejected.jsonl` lists


@public_function(PACK_OPTIONS)
def pack(
    source: Data,
    output_dir: PathName,
    *,
    shard_size: PositiveCount = 10000,
    resize: PositiveCount | None = None,
    shuffle: bool = True,
    overwrite: bool = False,
    num_workers: Count | None = None,
    **options: object,
) -> PackResult:
    """Turn a table, a folder of images, loose tars or data in memory into shuffled, indexed shards.

    Args:
        source: The data to pack, as a path or in memory, or a list of several.
        output_dir: The folder for the shards, on disk or in a bucket. An unfinished one is continued.
        shard_size: The number of samples in a shard.
        resize: Shrink larger images to this many pixels on the longer side, as JPEG.
        shuffle: If False, keep the samples in the source's order.
        overwrite: Replace any other shards in the output folder.
        num_workers: The number of worker processes. By default, one for each CPU core.
        **options: The other flags of `clipmill pack`, such as `csv_caption_key`, `caption_template` and `seed`.
    """
    from clipmill.curation import packer
    from clipmill.sources.snapshots import joined_sources

    sources, folder = joined_sources(source), place_of(absolute(str(output_dir)))
    config = with_absolute_paths(merge_layers(("", options | {"train_data": sources})))
    workers = usable_cores() if num_workers is None else num_workers
    manifest = packer.pack(sources, folder, config, packer.PackOptions(shard_size, shuffle, resize, workers, overwrite))
    with (folder / REJECTED).open("rb") as file:
        return PackResult(folder, manifest.samples, len(manifest.paths), sum(1 for _ in file))
