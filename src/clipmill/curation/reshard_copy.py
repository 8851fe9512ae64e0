"""Writing one output shard of a reshard."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass

from clipmill.curation.output import OutputFolder, Receipt
from clipmill.curation.reshard_captions import with_drawn_caption
from clipmill.curation.reshard_plan import ReshardPlan
from clipmill.errors import DamagedSampleError, Problem
from clipmill.images.blur import FACE_FIELD, Boxes, blur_boxes, in_either_frame
from clipmill.images.decode import decode_image
from clipmill.images.encode import common_extension, encode_image
from clipmill.seeds import derive_seed
from clipmill.shards.pool import Pool
from clipmill.shards.writer import Sample, take_key, write_shard
from clipmill.sources.caption_table import CaptionTable
from clipmill.sources.captions import json_fields
from clipmill.sources.file_list import IMAGE_EXTENSIONS
from clipmill.sources.uids import sample_uid, with_uid
from clipmill.storage.files import publish_text

_JPEG_QUALITY = 95


@dataclass(frozen=True)
class ShardCopier:
    pool: Pool
    plan: ReshardPlan
    output: OutputFolder
    table: CaptionTable | None

    def __call__(self, number: int) -> Receipt:
        options, problems = self.plan.options, []
        tallies, keys = {"blur_count": 0.0, "blur_time": 0.0, "covered": 0.0, "recaptioned": 0.0}, set[str]()

        def samples() -> Iterator[Sample]:
            for wanted in self.plan.wanted(number):
                for (_, key, boxes), stored in zip(wanted, self.pool.read([w.number for w in wanted]), strict=True):
                    try:
                        members = self._converted(dict(stored.members), boxes, tallies)
                    except DamagedSampleError as error:
                        problems.append(Problem("undecodable", f"{stored.key} in {stored.shard}", str(error)))
                        continue
                    if self.table:
                        uid = sample_uid(stored.key, stored.members)
                        new, seed = self.table.captions_of(uid), derive_seed(options.seed, uid.hex(), key or "")
                        drawn = with_drawn_caption(members, new, options.caption_table_prob, seed)
                        tallies["covered"] += bool(new)
                        tallies["recaptioned"] += bool(drawn)
                        members = drawn or members
                    new_key = take_key(key or stored.key, keys)
                    if (new_key, members) == (stored.key, stored.members):
                        yield new_key, members
                    else:  # a stable uid would change with them
                        yield new_key, with_uid(members, sample_uid(stored.key, stored.members))

        facts = write_shard(self.output.path / options.output_shard_format.format(number), samples())
        stats = self.output.path / options.output_shard_stats_format.format(number)
        publish_text(stats, json.dumps({"successes": facts.samples}))
        receipt = Receipt(facts, problems, tallies)
        self.output.record(number, receipt)
        return receipt

    def _converted(self, members: dict[str, bytes], boxes: Boxes | None, tallies: dict[str, float]) -> dict[str, bytes]:
        options = self.plan.options
        if options.inject_blur_metadata and boxes is not None:
            members = members | {"json": json.dumps(json_fields(members) | {FACE_FIELD: boxes.tolist()}).encode()}
        faces = boxes if options.apply_blur and boxes is not None and len(boxes) else None
        if faces is None and not options.resize and not options.reencode:
            return members
        started = time.perf_counter()
        images = [extension for extension in members if extension in IMAGE_EXTENSIONS]
        # A second image, such as a thumbnail or one under an unknown extension, could show the same face.
        others = [name for name, data in members.items() if name not in images[:1] and common_extension(data)]
        if not images or (faces is not None and (others or images[1:])):
            raise DamagedSampleError("it has several images to blur" if images else "it has no image")
        extension, image = self._convert_image(images[0], members[images[0]], faces)
        if extension in images[1:]:
            raise DamagedSampleError(f"its image would replace its other .{extension} member")
        if faces is not None:
            tallies["blur_count"] += 1
            tallies["blur_time"] += time.perf_counter() - started
        return dict((extension, image) if name == images[0] else (name, data) for name, data in members.items())

    def _convert_image(self, extension: str, data: bytes, faces: Boxes | None) -> tuple[str, bytes]:
        options = self.plan.options
        pixels = decode_image(data, options.max_image_pixels)
        if faces is not None:
            pixels = blur_boxes(pixels, in_either_frame(faces, data))
        elif not options.reencode and max(pixels.shape[:2]) <= (options.resize or 0):
            return extension, data
        extension = options.reencode or ("jpg" if faces is None else "webp")
        quality = options.reencode_webp_quality if extension == "webp" else _JPEG_QUALITY
        return extension, encode_image(pixels, extension, quality, options.resize)
