"""The data of a store: any source, with the captions that it has."""

from pydantic import BaseModel, JsonValue

from clipmill.errors import InputError, first_line
from clipmill.options.base import changed_among
from clipmill.options.common import ReadOptions
from clipmill.options.import_paths import DATASET
from clipmill.sources.autodetect import Part, holds_shards, open_file_list, open_pairs, open_pictures
from clipmill.sources.lanes import LaneSource
from clipmill.sources.mixture import open_parts
from clipmill.sources.records import Chain, Source, Team
from clipmill.terminal import log

CAPTION_OPTIONS = ("text_key", "json_text_key", "csv_caption_key", "csv_label_key", "caption_template")


class StoredData(BaseModel):
    """The data set that a store covers."""

    fingerprint: str
    records: int
    options: dict[str, JsonValue]  # of `ReadOptions`, where they are not at their defaults
    needs_captions: bool = False  # if so, samples without a caption have no record number


def open_source(options: ReadOptions, team: Team, *, needs_captions: bool = False) -> tuple[Source, StoredData]:
    parts = open_parts(options, team, open_pairs if needs_captions else _open_with_optional_captions).sources
    source = Chain(parts)
    if not len(source):
        raise InputError(f"{options.train_data} has no sample of --subset.")
    given = options.model_dump(mode="json", include=set(ReadOptions.model_fields), exclude_defaults=True)
    # Shards may be indexed later, and each order numbers the records in its own way.
    given["data_order"] = "::".join("lanes" if isinstance(part, LaneSource) else "indexed" for part in parts)
    return source, StoredData(
        fingerprint=source.fingerprint, records=len(source), options=given, needs_captions=needs_captions
    )


def _open_with_optional_captions(name: str, options: ReadOptions, team: Team) -> Part:
    if name.startswith(DATASET) or team.on_main(lambda: holds_shards(name)):
        return open_pictures(name, options, team)
    try:
        listing = open_file_list(name, options, keeps_uncaptioned=True)
    except InputError as error:
        if changed_among(options, CAPTION_OPTIONS):
            raise
        pictures = open_pictures(name, options, team)
        log.info(f"note: only the pictures of {name} are read. {first_line(error)}")
        return pictures
    listing.check(options.max_damaged_fraction)
    return listing
