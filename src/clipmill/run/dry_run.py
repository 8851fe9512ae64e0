"""What a dry run tries beyond the plan: a few samples of each source, and the model if its files are at hand."""

import itertools
import os
import random
from collections.abc import Callable, Iterator
from functools import partial

from clipmill.checkpoint.discovery import ALONE
from clipmill.config.phases import in_phase
from clipmill.errors import DamagedSampleError, InputError, listing
from clipmill.evaluation.task import RunEvaluation
from clipmill.images.decode import decode_image
from clipmill.models.factory import build_skeleton, read_architecture
from clipmill.models.footprint import measure_footprint
from clipmill.models.resize import Change
from clipmill.models.weights import fitted_weights, read_tensors, weights_file
from clipmill.options.common import CommonOptions
from clipmill.options.model import ModelOptions
from clipmill.run.build import prepare_model
from clipmill.run.plan import RunPlan
from clipmill.shards.patterns import PIPE
from clipmill.sources.captioned_images import CaptionedImages
from clipmill.sources.labelled_images import LabelledImages
from clipmill.sources.lanes import LaneSource
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Chain, Record, Source
from clipmill.sources.shard_set import dry_run
from clipmill.storage.urls import is_url
from clipmill.terminal import log, muted

_ENOUGH_SOUND_SAMPLES = 4
_MOST_SAMPLES = 32
_MOST_PARAMETERS = 1_000_000_000
_MOST_SAMPLES_FOR_OWN_MODEL = 100_000  # a recipe may go through the data to make its model


def rehearse(plan: RunPlan) -> None:
    _try_training_data(plan)
    _try_evaluation_data(plan)
    try_later_data(plan)
    if obstacle := _obstacle_to_building(plan):
        log.info(f"note: the model's weights and tokenizer are checked only when training starts, since {obstacle}.")
        if not (plan.recipe.own_model or plan.checkpoint):
            _try_shapes(plan.config, plan.start.weights or plan.config.pretrained)
    elif plan.recipe.own_model or _places_of_model(plan.config) or plan.start.weights:
        prepare_model(plan, ALONE)


def _try_shapes(config: CommonOptions, weights: str | None) -> None:
    """Whether a file on this disk can be resized to the model, which is built without any weights."""
    if weights and os.path.exists(weights):
        try:
            model = build_skeleton(config, "meta", config.cache_dir).model
        except (RuntimeError, NotImplementedError, InputError):  # some models' code looks at values
            return
        change = Change(kept_text_positions=config.keep_text_positions)
        fitted_weights(model, read_tensors(weights_file(weights)), weights, change)


def try_later_data(plan: RunPlan) -> None:
    for later in plan.later:
        with in_phase(later.config, later.number), muted(log):
            _try_training_data(later)
            _try_evaluation_data(later)


def _try_training_data(plan: RunPlan) -> None:
    source, use = plan.data.source, partial(plan.recipe.describe_sample, plan.config)
    parts = source.parts if isinstance(source, Chain) else [source]
    for name, part in zip((plan.config.train_data or "").split("::", len(parts) - 1), parts, strict=True):
        stream = next((each for each in plan.data.streams if each is part), None)
        first = stream.shards[0] if stream else name
        if isinstance(stream, LaneSource) and stream.found.is_remote:
            with dry_run():  # only the records that opening it has seen, which lack any large picture
                _try_samples(name, (record for record in stream.records_in(first) if record.image), use)
        elif (plan.data.is_remote or plan.data.streams) and (is_url(first) or first.startswith(PIPE)):
            log.info(f"note: a dry run decodes no image of {name}, since that can download a whole shard.")
        else:  # a stream's own `read` would fill a buffer for shuffling
            _try_samples(name, stream.records_in(first) if stream else _some_records(part), use)


def _try_evaluation_data(plan: RunPlan) -> None:
    """Pairs and classes on this disk. What --val-fraction holds out has been tried with the training data."""
    config, most_pixels = plan.config, plan.config.max_image_pixels
    given = filter(None, (config.val_data, config.zeroshot_data, config.imagenet_val, config.imagenet_v2))
    if config.val_fraction or any("://" in names or PIPE in names for names in given):
        return
    for evaluation in plan.evaluations:
        data = getattr(evaluation.task, "data", None) if isinstance(evaluation, RunEvaluation) else None
        if isinstance(data, CaptionedImages):
            _try_samples(data.name, _some_records(data.source), PairReader(data.captions, most_pixels, blur_field=None))
        elif isinstance(data, LabelledImages):
            _try_samples(data.name, _some_records(data.source), lambda each, _: decode_image(each.image, most_pixels))


def _try_samples(name: str, records: Iterator[Record], use: Callable[[Record, int], object]) -> None:
    sound, reasons = 0, []
    for record in itertools.islice(records, _MOST_SAMPLES):
        try:
            use(record, 0)
            sound += 1
        except DamagedSampleError as error:
            reasons.append(f"{record.key} in {record.origin}: {error}")
        if sound == _ENOUGH_SOUND_SAMPLES:
            break
    if reasons and not sound:
        raise InputError(
            f"No sample that was tried of {name} is usable. Check the data and its flags:{listing(reasons, 3)}"
        )
    if reasons:
        log.warning(
            f"{len(reasons)} of {len(reasons) + sound} samples tried of {name} are unusable:{listing(reasons, 3)}"
        )


def _some_records(source: Source) -> Iterator[Record]:
    for number in random.Random(0).sample(range(len(source)), min(len(source), _MOST_SAMPLES)):
        yield from source.read([number])


def _obstacle_to_building(plan: RunPlan) -> str | None:
    config, own = plan.config, plan.recipe.own_model
    places = [*_places_of_model(config), *filter(None, [plan.start.weights])]
    architecture = own.read_architecture(config) if own else read_architecture(config, cache_dir=config.cache_dir)
    text, is_a_name = architecture.get("text_cfg", {}), ":" not in config.model
    needs_the_hub = config.pretrained_image or "hf_model_name" in text or (is_a_name and "hf_tokenizer_name" in text)
    if needs_the_hub or not all(map(os.path.exists, places)):
        return "they may have to be downloaded"
    if own and (plan.data.is_remote or plan.data.streams or len(plan.data.source) > _MOST_SAMPLES_FOR_OWN_MODEL):
        return "making this model reads the data"
    if own or places:
        skeleton = partial(own.build_skeleton, config) if own else None
        if measure_footprint(config, config.cache_dir, skeleton).parameters > _MOST_PARAMETERS:
            return "the model is large"
    return None


def _places_of_model(options: ModelOptions) -> list[str]:
    """Its folders, files, tags and names on the Hub."""
    scheme, _, place = options.model.partition(":")
    folder = place if scheme in ("local-dir", "hf") else options.model if place else None
    return list(filter(None, (folder, options.vision_model, options.text_model, options.tokenizer, options.pretrained)))
