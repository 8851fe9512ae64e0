"""Dividing pictures with captions into training data and validation data."""

from dataclasses import replace

import numpy as np

from clipmill.data.training_data import TrainingData
from clipmill.errors import InputError
from clipmill.options.evaluation import TaskOptions
from clipmill.options.groups import group_key_of
from clipmill.sources.captioned_images import CaptionedImages
from clipmill.sources.captions import Captions
from clipmill.sources.held_out import Selection, choose_held_out, read_ids
from clipmill.sources.records import Team
from clipmill.sources.sample_keys import SampleKey

HELD_OUT = "the held-out data"


def split_pairs(config: TaskOptions, data: TrainingData, team: Team) -> tuple[TrainingData, CaptionedImages]:
    if data.streams:
        raise InputError(
            "--val-fraction needs data that can be read in random order, and these shards are streamed. Name "
            "some of them as --val-data instead, or give plain tars with --data-order indexed and without "
            "--stream."
        )
    name, option = (config.split_key, "split_key") if config.split_key else (group_key_of(config), "group_key")
    key = SampleKey.named(name, option, config) if name else None
    is_held_out = choose_held_out(*read_ids(data.source, key, config, team), config)
    sizes = [int((~part).sum()) for part in np.split(is_held_out, np.cumsum(data.sizes)[:-1])]
    if 0 in sizes:
        part = (config.train_data or "").split("::")[sizes.index(0)]
        raise InputError(f"--val-fraction holds out all of {part}. Lower it, or name a finer column with --split-key.")
    kept, held_out = (Selection(data.source, np.flatnonzero(side)) for side in (~is_held_out, is_held_out))
    count = min(len(held_out), config.val_num_samples or len(held_out))
    captions = replace(Captions.from_options(config), field_weights=(), new_probability=0)
    return replace(data, source=kept, sizes=sizes), CaptionedImages(HELD_OUT, held_out, captions, count)
