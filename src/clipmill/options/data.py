"""The options that say which samples are read, and how."""

from typing import Annotated, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from clipmill.options.base import Options, option, parameters
from clipmill.options.per_source import DataOrder, with_sources_joined
from clipmill.options.values import (
    KEY_VALUE_PAIRS,
    ONE_OR_MORE,
    Amount,
    Count,
    FilePath,
    Joined,
    Parameters,
    PositiveAmount,
    PositiveCount,
    ProperShare,
    Share,
    Sources,
    Texts,
)

DEFAULT_TABLE_PROB = 0.5
DEFAULT_IMAGE_KEY = "jpg;png;jpeg;webp"
DEFAULT_MAX_IMAGE_PIXELS = 250_000_000


class Augmentation(Options):
    """The keys of `--aug-cfg`."""

    scale: tuple[PositiveAmount, PositiveAmount] = (0.9, 1.0)
    ratio: tuple[PositiveAmount, PositiveAmount] = (3 / 4, 4 / 3)
    color_jitter: Amount | tuple[Amount, ...] | None = None
    color_jitter_prob: Share | None = None
    gray_scale_prob: Share | None = None
    re_prob: Share | None = None
    re_count: PositiveCount | None = None
    use_timm: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scale[0] > self.scale[1] or self.ratio[0] > self.ratio[1]:
            raise ValueError("scale and ratio are (lowest, highest)")
        jitter = self.color_jitter if isinstance(self.color_jitter, tuple) else ()
        if self.color_jitter_prob and not self.use_timm and (len(jitter) != 4 or jitter[3] > 0.5):
            raise ValueError("color_jitter_prob needs color_jitter=(brightness, contrast, saturation, hue up to 0.5)")
        return self


class DataOptions(Options):
    """Data"""

    train_data: Sources | None = option(
        None,
        "The training data: WebDataset tar shards, a table (CSV, Parquet or JSON) or a folder of images. Join "
        "several sources with ::",
    )
    train_data_args: Parameters = parameters(
        "Keyword arguments of a training dataset that is given as python:IMPORT_PATH"
    )
    train_data_upsampling_factors: Joined | None = option(
        None, "Sampling weight of each source of --train-data, such as 1::2.5"
    )
    train_num_samples: PositiveCount | None = option(None, "Number of samples in an epoch (default: all)")
    image_key: str = option(
        DEFAULT_IMAGE_KEY,
        "File extensions of a sample's image in a tar shard, separated by ; in order of preference",
        fixed=True,
    )
    text_key: str = option(
        "txt", "File extensions of a sample's caption, separated by ; in order of preference", fixed=True
    )
    json_text_key: str | None = option(
        None,
        "Read the caption from the first of these fields of a sample's .json file that has text, such as 'a;b'. The "
        "name txt stands for the .txt file",
        fixed=True,
    )
    json_text_key_probs: Annotated[tuple[Amount, ...], ONE_OR_MORE] | None = option(
        None, "Choose among the fields of --json-text-key at random, with these weights"
    )
    caption_per_line: bool = option(False, "Treat each line of a caption file as a separate caption")
    caption_table: Sources | None = option(
        None,
        "A table of new captions by uid, such as synthetic ones: a Parquet, CSV or JSONL file, or a folder of them",
    )
    caption_table_key: str | None = option(
        None, "Column of --caption-table that has the captions (default: detected by its name)"
    )
    caption_table_prob: Share = option(
        DEFAULT_TABLE_PROB,
        "Probability of using the caption from --caption-table when a sample also has its own",
        fixed=True,
    )
    subset: Sources | None = option(None, "Use only the samples whose uids are in this .npy file, repeats included")
    max_train_samples: PositiveCount | None = option(None, "Use only the first N training samples, for a trial run")
    val_fraction: ProperShare | None = option(
        None,
        "Hold out this fraction of the training data for validation. Every run holds out the same samples",
        fixed=True,
    )
    split_key: str | None = option(
        None,
        "Samples with the same value in this column stay on the same side of the --val-fraction split (default: the "
        "recipe's groups, or samples with the same image)",
    )
    blur_field: str | None = option(
        None, "While loading, blur the boxes, such as faces, that this field of a sample's .json file lists"
    )
    data_root: FilePath | None = option(
        None, "Folder that a table's image paths are relative to (default: the table's folder)"
    )
    csv_img_key: str | None = option(None, "Column of images in a table (default: detected by its name)")
    csv_caption_key: str | None = option(None, "Column of captions in a table (default: detected by its name)")
    csv_label_key: str | None = option(None, "Column of class names in a table (default: detected by its name)")
    csv_separator: str | None = option(None, "Character between the columns of a table (default: detected)")
    csv_encoding: str | None = option(None, "Text encoding of a table, such as cp1250 (default: detected)")
    caption_template: Texts = option(
        (),
        "Make captions from these templates, where {c} is the class name and a name such as {title} is a column of "
        "the table",
    )
    split: Texts = option((), "Use only these splits of a table or dataset folder, such as train")
    leaf_classes: bool = option(
        False, "In nested class folders, use the folder that directly holds an image as its class"
    )
    aug_cfg: Annotated[Augmentation, KEY_VALUE_PAIRS] = Field(
        default_factory=Augmentation,
        description="Data augmentation settings, as in open_clip: scale, ratio, color_jitter, color_jitter_prob, "
        "gray_scale_prob, re_prob, re_count and use_timm",
    )
    aug_ramp_start: Amount | None = option(
        None,
        "Use center crops and no augmentation before this epoch, which may be a fraction. Afterwards the crop's "
        "ranges, the color jitter and the probabilities grow linearly",
    )
    aug_ramp_epochs: Amount | None = option(
        None,
        "Number of epochs from --aug-ramp-start until --aug-cfg has its full strength (default: the rest of the run)",
    )
    views: PositiveCount | None = option(
        None,
        "Give each image this many fixed augmentations instead of a new one in every epoch, so that the features of "
        "frozen layers can be cached. It changes the result",
        fixed=True,
        le=1024,
    )
    scaled_decoding: bool = option(False, "Decode large JPEGs at a reduced size. It is faster, but changes the pixels")
    read_run: PositiveCount | None = option(
        None,
        "Number of consecutive samples that are read from a shard in one request (default: 1 on disk; in a bucket 32, "
        "or fewer if a batch would then hold under 128 such runs)",
        fixed=True,
    )
    stream: bool = option(
        False,
        "Stream whole shards, in the lane order, instead of reading single samples through an index (default: on for "
        "remote shards without an index)",
    )
    data_order: DataOrder | None = option(
        None, "How the data is shuffled: indexed shuffles all samples, and lanes streams whole shards, as --stream does"
    )
    lanes: PositiveCount | None = option(
        None,
        "Number of shard streams (lanes) that feed each batch when streaming. To resume on more GPUs later, start "
        "with 4 for each of them (default: 4 for each rank, or 16 in a single process)",
        fixed=True,
    )
    shuffle_block: PositiveCount | None = option(
        None,
        "Number of samples that each lane shuffles together when streaming, like a shuffle buffer (default: 8,192 or "
        "one shard, and fewer if the shard cache is small)",
        fixed=True,
    )
    seed: Count = option(0, "Random seed of the initial weights, the data order and the augmentation", fixed=True)

    @model_validator(mode="before")
    @classmethod
    def _join_listed_sources(cls, values: object) -> object:
        return with_sources_joined(values) if isinstance(values, dict) else values

    @field_validator("image_key", "text_key")
    @classmethod
    def _fill_in_empty_parts(cls, keys: str, info: ValidationInfo) -> str:
        usual = DataOptions.model_fields[str(info.field_name)].default
        return "::".join(part.strip() or usual for part in keys.split("::")) if "::" in keys else keys


class LoaderOptions(Options):
    """Data loading"""

    workers: Count = option(4, "Number of data loader worker processes for each rank")
    index_cache: FilePath | None = option(None, "Folder for the shards' indexes (default: beside the shards)")
    shard_cache: FilePath | None = option(
        None,
        "Folder for this node's copies of remote shards, best on a local SSD (default: in $XDG_CACHE_HOME or $TMPDIR)",
    )
    shard_cache_gb: PositiveAmount | None = option(None, "Maximum size of the shard cache, in GB (default: 50)")
    allow_damaged_shards: bool = option(
        False, "Use the readable samples instead of stopping when shards are missing or truncated"
    )
    max_damaged_fraction: Share = option(0.05, "Stop when more than this fraction of the samples is unusable")
    max_image_pixels: Count = option(
        DEFAULT_MAX_IMAGE_PIXELS, "Images with more pixels than this count as damaged. 0 means no limit"
    )


class ReadOptions(LoaderOptions, DataOptions):
    """All that opening a source needs."""


# These say where a sample's own captions are.
CAPTION_OPTIONS = ("text_key", "json_text_key", "csv_caption_key", "csv_label_key", "caption_template")
CAPTION_TABLE_OPTIONS = ("caption_table", "caption_table_key", "caption_table_prob")
# What any command needs to read the data as training does.
READING_OPTIONS = (
    *("image_key", "text_key", "json_text_key", "data_root", "caption_template", "max_image_pixels"),
    *("split", "leaf_classes"),
    *(name for name in DataOptions.model_fields if name.startswith("csv_")),
)
