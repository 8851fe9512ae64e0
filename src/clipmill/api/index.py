from collections.abc import Sequence
from dataclasses import dataclass

from clipmill.config.arguments import PathName, public_function
from clipmill.options.paths import absolute
from clipmill.options.values import as_sequence
from clipmill.parallel import usable_cores


@dataclass(frozen=True)
class IndexResult:
    """The size of the data that was indexed."""

    samples: int
    shards: int


@public_function()
def index(
    data: PathName | Sequence[PathName], *, index_cache: PathName | None = None, allow_damaged_shards: bool = False
) -> IndexResult:
    """Index tar shards ahead of training.

    Args:
        data: A folder or a pattern of shards, or a list of several.
        index_cache: The folder for the indexes. By default they go beside the shards.
        allow_damaged_shards: Count the readable samples of missing or truncated shards instead of raising an error.
    """
    from clipmill.shards.patterns import find_shards
    from clipmill.shards.validation import check_shards, summarize_shards

    sources = (source for joined in as_sequence(data) for source in str(joined).split("::"))
    shards = list(dict.fromkeys(shard for source in sources for shard in find_shards(absolute(source.strip()))))
    summaries = summarize_shards(shards, absolute(str(index_cache)) if index_cache else None, usable_cores())
    check_shards(dict(zip(shards, summaries, strict=True)), allow_damage=allow_damaged_shards)
    return IndexResult(sum(summary.count for summary in summaries), len(shards))
