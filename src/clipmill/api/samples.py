from dataclasses import dataclass

from clipmill.api.train import plain_options
from clipmill.config.arguments import Names, PathName, public_function
from clipmill.storage.urls import place_of

SAMPLES_OPTIONS = ("train_data", "caption_table", "teacher_embeddings", "index_cache")


@dataclass(frozen=True)
class Sample:
    """One row of a step's global batch."""

    row: int
    key: str
    shard: str  # or the row of its table
    caption: str
    replaces: str | None  # the key of the damaged sample that it stood in for
    details: dict[str, object]  # what else the recipe says about it


@public_function(SAMPLES_OPTIONS)
def samples(run: PathName, step: int, *, allow_import: Names = (), **options: object) -> list[Sample]:
    """List the samples that one step of a run was given.

    Args:
        run: A run folder, on disk or in a bucket.
        step: The training step, counted from 1, as in metrics.jsonl.
        allow_import: The import paths that the run's options may import.
        **options: Where `train_data`, `caption_table`, `teacher_embeddings` or `index_cache` is now, if it has moved.
    """
    from clipmill.run.step_samples import list_samples

    listed = []
    for entry in list_samples(place_of(run), step, plain_options(options), allow_import):
        common = {name: entry.pop(name) for name in ("row", "key", "shard", "caption", "replaces")}
        listed.append(Sample(**common, details=entry))
    return listed
