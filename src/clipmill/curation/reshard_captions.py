"""`reshard --caption-table`: each copy of a sample gets one caption, its own or a new one."""

import itertools
import json
from contextlib import suppress

from clipmill.curation.reshard_plan import ReshardPlan
from clipmill.errors import DamagedSampleError
from clipmill.shards.pool import Pool
from clipmill.sources.caption_join import SHARDS_TO_TRY, covers_nothing
from clipmill.sources.caption_table import CaptionTable
from clipmill.sources.captions import draws_new_caption, json_fields, one_of
from clipmill.sources.records import shuffled_numbers
from clipmill.sources.uids import sample_uid
from clipmill.text_files import decode_caption


def with_drawn_caption(
    members: dict[str, bytes], new: list[str], probability: float, seed: int
) -> dict[str, bytes] | None:
    """None if the sample keeps its own. A caption that is replaced moves to the JSON."""
    own = ""
    with suppress(UnicodeDecodeError):
        own = decode_caption(members.get("txt", b"")).strip()
    if not new or (own and not draws_new_caption(probability, seed)):
        return None
    changed = members | {"txt": one_of(new, seed).encode()}
    if own:
        with suppress(DamagedSampleError):  # the JSON is no object, and stays as it is
            fields = json_fields(members)
            changed["json"] = json.dumps(fields | {"original_caption": fields.get("original_caption", own)}).encode()
    return changed


def require_coverage(pool: Pool, plan: ReshardPlan, table: CaptionTable) -> None:
    """Before anything is written. Stops reading at the first sample that the table has."""
    shards, tried = shuffled_numbers(range(min(plan.shard_count, SHARDS_TO_TRY)), plan.shard_count, seed=0), 0
    for shard in shards:
        for wanted in itertools.islice(plan.wanted(shard), SHARDS_TO_TRY // len(shards)):
            samples = pool.read([each.number for each in wanted], images=())
            if any(table.captions_of(sample_uid(sample.key, sample.members)) for sample in samples):
                return
            tried += len(samples)
    raise covers_nothing(str(plan.options.caption_table), tried)
