from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from clipmill.config.arguments import Data, PathName, public_function
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import with_absolute_paths
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError, Problem
from clipmill.options.base import RawOptions
from clipmill.options.data import CAPTION_TABLE_OPTIONS, READING_OPTIONS
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.options.values import Count, PositiveCount
from clipmill.parallel import usable_cores
from clipmill.terminal import track

if TYPE_CHECKING:
    from clipmill.curation.inspection import DecodedSample, Inspection

INSPECT_OPTIONS = (
    *("global_batch_size", "group_key"),  # for the estimate of false negatives
    *READING_OPTIONS,
    *("caption_per_line", "json_text_key_probs", "subset", "blur_field", "aug_cfg", "seed", "index_cache"),
    *CAPTION_TABLE_OPTIONS,
)
_AT_ONCE = 64


@dataclass(frozen=True)
class InspectResult:
    """What `inspect` found. Printing it gives the report of the command."""

    samples: int
    decoded: int  # of the samples that were tried, those that are usable
    problem_counts: dict[str, int]  # by kind
    problems: list[Problem]  # the first 1,000 of each kind
    inspection: "Inspection" = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.inspection.describe()

    def as_json(self) -> dict[str, object]:
        """The whole report, with the percentiles of image sizes and caption lengths."""
        return self.inspection.report()

    def raise_for_problems(self) -> None:
        if self.problems:
            data, count = self.inspection.config.train_data, sum(self.problem_counts.values())
            raise InputError(f"{data} has {count:,} problem(s).")


@public_function(INSPECT_OPTIONS)
def inspect(
    data: Data,
    *,
    max_samples: PositiveCount | None = None,
    strict: bool = False,
    contact_sheet: PathName | None = None,
    image_size: Annotated[int, Field(ge=1, le=4096)] = 224,
    num_workers: Count | None = None,
    on_sample: "Callable[[DecodedSample], object] | None" = None,
    **options: object,
) -> InspectResult:
    """Check data by reading it as training does.

    Args:
        data: Anything that `train` takes as `train_data`, as a path or in memory.
        max_samples: Decode only this many random samples, and skip the checksums.
        strict: Raise `InputError` if there is any problem.
        contact_sheet: Write a grid of 32 random samples with their captions to this image file.
        image_size: Draw the contact sheet as a model with this input size sees it.
        num_workers: The number of worker processes. By default, one for each CPU core.
        on_sample: Called with the key, caption, width and height of each usable sample.
        **options: The other flags of `clipmill inspect`, such as `csv_caption_key` and `global_batch_size`.
    """
    from clipmill.curation.contact_sheet import draw_contact_sheet
    from clipmill.curation.inspection import Inspection

    config, workers = _config(data, options), usable_cores() if num_workers is None else num_workers
    found = Inspection(config, workers, config.global_batch_size or DEFAULT_BATCH_SIZE)
    if contact_sheet:
        draw_contact_sheet(found, Path(str(contact_sheet)), image_size)
    for sample in found.samples(max_samples):
        if on_sample:
            on_sample(sample)
    if max_samples is None:
        found.verify_checksums()
    result = InspectResult(len(found.source), found.formats.total(), dict(found.problem_counts), found.problems, found)
    if strict:
        result.raise_for_problems()
    return result


def list_uids(data: Data, options: RawOptions) -> Iterator[dict[str, str]]:
    """Of the samples without a caption too."""
    from clipmill.embeddings.source import open_source
    from clipmill.sources.records import Alone, UnusableRecord
    from clipmill.sources.uids import uid_of

    source, _ = open_source(_config(data, options), Alone())
    numbers = range(len(source))
    records = (record for first in numbers[::_AT_ONCE] for record in source.read(numbers[first : first + _AT_ONCE]))
    for record in track(records, "reading samples", len(source)):
        if not isinstance(record, UnusableRecord):
            yield {"uid": uid_of(record), "key": record.key, "origin": record.origin}


def _config(data: Data, options: RawOptions) -> TrainConfig:
    from clipmill.sources.snapshots import joined_sources

    return with_absolute_paths(merge_layers(("", {**options, "train_data": joined_sources(data)})))
