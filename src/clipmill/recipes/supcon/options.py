"""The options of supervised contrastive training, and its defaults."""

from collections.abc import Iterator
from typing import Self

from clipmill.errors import InputError
from clipmill.options.base import Defaults, NoEffect, RawOptions, option, refuse_changed
from clipmill.options.common import CommonOptions
from clipmill.options.data import CAPTION_TABLE_OPTIONS
from clipmill.options.derived import is_pretrained
from clipmill.options.groups import GroupOptions
from clipmill.options.values import PositiveAmount, PositiveCount

_NOT_APPLICABLE = ("subset", "stream", "train_data_upsampling_factors", "blur_field", *CAPTION_TABLE_OPTIONS)
_BATCH_SIZES = {"global_batch_size", "groups_per_batch"}


class SupconOptions(GroupOptions, CommonOptions):
    """groups of images that belong together, with the supervised contrastive loss"""

    groups_per_batch: PositiveCount | None = option(None, "Number of groups in each batch (default: 32)")
    items_per_group: int | None = option(
        None, "Number of images from each group in a batch (default: 2)", fixed=True, ge=2
    )
    temperature: PositiveAmount | None = option(None, "Temperature of the SupCon loss (default: 0.07)")
    section: str = option("train", "In a JSON object of groups, the section to train on")
    val_section: str = option("val", "In a JSON object of groups, the section to evaluate on")
    section_field: str = option("section", "In a JSON object of groups, the field that names a group's section")
    folder_field: str = option(
        "gender", "In a JSON object of groups, the field that names a group's folder under images/"
    )
    items_field: str = option("outfit", "In a JSON object of groups, the field that lists a group's items")

    tolerated = ("section", "val_section", "section_field", "folder_field", "items_field")

    @classmethod
    def without_effect(cls, config: Self) -> Iterator[NoEffect]:
        yield NoEffect(["siglip"], "on the loss of --recipe supcon")
        captions = ("caption_template", "caption_per_line", "csv_caption_key", "json_text_key", "json_text_key_probs")
        yield NoEffect((*captions, "text_key"), "under --recipe supcon, which reads no captions")

    @classmethod
    def superseded(cls, layer: RawOptions, below: RawOptions) -> set[str]:
        if any(layer.get(name) is not None for name in _BATCH_SIZES):
            return _BATCH_SIZES
        if layer.get("items_per_group") and below.get("groups_per_batch"):
            return {"global_batch_size"}  # it is their product
        return set()

    @classmethod
    def recipe_defaults(cls, config: Self) -> Defaults:
        refuse_changed(config, _NOT_APPLICABLE, "does not apply to --recipe supcon. Remove it.")
        items = config.items_per_group or 2
        groups = config.groups_per_batch or (config.global_batch_size or 32 * items) // items
        if groups < 2 or config.global_batch_size not in (None, groups * items):
            raise InputError(
                "The batch is --groups-per-batch (at least 2) times --items-per-group. Drop --global-batch-size."
            )
        defaults: Defaults = {"items_per_group": items, "groups_per_batch": groups, "global_batch_size": groups * items}
        defaults |= {"temperature": 0.07, "wd": 0.01, "grad_clip_norm": 1.0, "warmup_ratio": 0.05}
        defaults |= {"lock_text": True, "export": "native"}
        if not config.lora_rank:
            defaults["lr"] = 1e-5
            if is_pretrained(config) and not config.lock_image:
                defaults["unfreeze_blocks"] = 2
        return defaults
