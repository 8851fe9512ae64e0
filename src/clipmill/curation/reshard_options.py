"""The options of `reshard`: DataComp's, and then ours."""

from dataclasses import dataclass

from clipmill.storage.urls import Place


@dataclass(frozen=True)
class ReshardOptions:
    input_dir: str  # several are joined by ::
    output_dir: Place
    subset_file: str | None
    num_shards: int | None
    first_shard: int
    num_workers: int
    shard_size: int
    shard_format: str | None
    output_shard_format: str
    shard_stats_format: str
    output_shard_stats_format: str
    shard_table: str
    write_shard_table: bool
    shuffle_bufsize: int
    blur_metadata_map: str | None
    apply_blur: bool
    inject_blur_metadata: bool
    reencode_webp_quality: int
    dry_run: bool
    overwrite: bool
    verbose: bool
    quiet: bool

    shuffle: bool
    seed: int
    resize: int | None
    reencode: str | None
    drop_missing_boxes: bool
    allow_damaged_shards: bool
    max_image_pixels: int
    index_cache: str | None
    part: tuple[int, int] | None
    merge: bool
    caption_table: str | None
    caption_table_key: str | None
    caption_table_prob: float

    @property
    def inputs(self) -> list[str]:
        return self.input_dir.split("::")

    @property
    def needs_boxes(self) -> bool:
        return self.apply_blur or self.inject_blur_metadata

    @property
    def shuffles(self) -> bool:
        return self.shuffle or self.shuffle_bufsize > 0

    def that_decide_the_output(self) -> tuple[object, ...]:
        """They are hashed into the job's name, so this order must stay."""
        shards = self.shard_size, self.output_shard_format, self.output_shard_stats_format
        faces = self.apply_blur, self.inject_blur_metadata, self.reencode_webp_quality
        samples = self.shuffles, self.seed, self.resize, self.reencode, self.drop_missing_boxes, self.max_image_pixels
        return *shards, *faces, *samples
