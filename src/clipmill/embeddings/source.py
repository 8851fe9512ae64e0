"""The data of a store: any source, with the captions that it has."""

from pydantic import BaseModel, JsonValue

from clipmill.errors import InputError
from clipmill.options.data import ReadOptions
from clipmill.sources.autodetect import open_pairs, open_with_optional_captions
from clipmill.sources.lanes import LaneSource
from clipmill.sources.mixture import open_parts
from clipmill.sources.records import Chain, Source, Team


class StoredData(BaseModel):
    """The data set that a store covers."""

    fingerprint: str
    records: int
    options: dict[str, JsonValue]  # of `ReadOptions`, where they are not at their defaults
    needs_captions: bool = False  # if so, samples without a caption have no record number
    files: str = ""  # of tables and folders: digests of the cells, and of the pictures' sizes and times


def open_source(options: ReadOptions, team: Team, *, needs_captions: bool = False) -> tuple[Source, StoredData]:
    opened = open_parts(options, team, open_pairs if needs_captions else open_with_optional_captions)
    parts = opened.sources
    source = Chain(parts)
    if not len(source):
        raise InputError(f"{options.train_data} has no sample of --subset.")
    given = options.model_dump(mode="json", include=set(ReadOptions.model_fields), exclude_defaults=True)
    # Shards may be indexed later, and each order numbers the records in its own way.
    given["data_order"] = "::".join("lanes" if isinstance(part, LaneSource) else "indexed" for part in parts)
    files = team.on_main(lambda: " ".join(each.checksum[:16] + each.identities_checksum for each in opened.file_lists))
    return source, StoredData(
        fingerprint=source.fingerprint, records=len(source), options=given, needs_captions=needs_captions, files=files
    )
