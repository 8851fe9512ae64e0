"""`clipmill.caption`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from clipmill.config.arguments import Data, Names, PathName, path_text, public_function
from clipmill.config.layers import merge_layers
from clipmill.config.model_choice import Model, ModelChoice, choose_model
from clipmill.embeddings.options import SOURCE_OPTIONS, store_config
from clipmill.errors import InputError, listing
from clipmill.options.base import RawOptions, flag_of
from clipmill.options.paths import absolute
from clipmill.recipes.caption.options import CaptionOptions, SearchOptions
from clipmill.storage.urls import place_of

if TYPE_CHECKING:
    from PIL import Image

    from clipmill.data.sweep import StoreResult

MODEL_OPTIONS = (*SearchOptions.model_fields, "pretrained", "batch_size", "device", "max_image_pixels", "cache_dir")
DATA_OPTIONS = [name for name in (*SOURCE_OPTIONS, "rank_timeout") if name not in MODEL_OPTIONS]
_ALL_OPTIONS = (*MODEL_OPTIONS, *DATA_OPTIONS, "precision")
USAGE = "Give images to print their captions, or else --data with -o, and no --json, for a table."


@dataclass(frozen=True)
class CaptionResult:
    """The captions of some images, or the table of a dataset's captions."""

    images: list[str]  # their paths, with folders listed
    captions: list[str]
    store: "StoreResult | None" = None


@public_function(_ALL_OPTIONS)
def caption(
    model: Model,
    images: "PathName | bytes | Image.Image | Iterable[PathName | bytes | Image.Image]" = (),
    *,
    data: Data | None = None,
    output: PathName | None = None,
    overwrite: bool = False,
    ema: bool = False,
    allow_import: Names = (),
    on_caption: Callable[[str, str], object] | None = None,
    **options: object,
) -> CaptionResult:
    """Describe images with a captioner or a CoCa model.

    Args:
        model: A captioner's run folder, checkpoint or export, a CoCa model, or what `load` returned.
        images: A file, a folder, encoded bytes or a Pillow image, or any number of them.
        data: In place of `images`, a whole dataset to caption, as a path or in memory.
        output: The folder for that dataset's captions, which `train` takes as `caption_table`.
        overwrite: Replace what an earlier call stored in the output folder.
        ema: Use the EMA weights, which a run keeps with `ema_decay`.
        allow_import: The import paths that a stored model may import.
        on_caption: Called with the path and the caption of each of `images` as soon as it is known.
        **options: The other flags of `clipmill caption`, such as `beam_size`, `batch_size` and `device`.
    """
    given = [images] if isinstance(images, str | bytes) or not isinstance(images, Iterable) else list(images)
    if given and data is None and not (output or overwrite):
        return _describe(choose_model(model, ema, allow_import), given, options, on_caption)
    if given or data is None or not output:
        raise InputError(USAGE)

    from clipmill.sources.snapshots import joined_sources

    choice, folder = choose_model(model, ema, allow_import), place_of(absolute(str(output)))
    config = table_config(choice.name, joined_sources(data), options)

    from clipmill.recipes.caption.caption_table import caption_data
    from clipmill.run.load import open_model

    opened = open_model(config, config.cache_dir, ema=choice.ema, allowed=choice.allow_import)
    return CaptionResult([], [], caption_data(opened.built, opened.describe(), config, folder, overwrite=overwrite))


def table_config(model: str, data: str, options: RawOptions) -> CaptionOptions:
    config = store_config(model, data, options, _ALL_OPTIONS)
    assert isinstance(config, CaptionOptions)
    return config


def _describe(
    model: ModelChoice, given: Iterable[object], options: RawOptions, on_caption: Callable[[str, str], object] | None
) -> CaptionResult:
    if unused := [name for name in DATA_OPTIONS if name in options]:
        raise InputError(f"{flag_of(unused[0])} has no effect without --data. Remove it.")
    config = merge_layers(("", {"precision": "fp32", **options, "model": model.name}))
    assert isinstance(config, CaptionOptions)
    images = [image for each in given for image in _images_in(each)]

    from clipmill.recipes.caption.inference import caption_pictures
    from clipmill.run.load import open_model

    built = open_model(config, config.cache_dir, ema=model.ema, allowed=model.allow_import).built
    result, unreadable = CaptionResult([], []), []
    for path, text, reason in caption_pictures(built, config, images):
        if reason:
            unreadable.append(f"{path}: {reason}")
            continue
        result.images.append(path)
        result.captions.append(text)
        if on_caption:
            on_caption(path, text)
    if unreadable:
        raise InputError(f"{len(unreadable):,} of {len(images):,} images have no caption:{listing(unreadable)}")
    return result


def _images_in(given: object) -> list[str] | list[bytes]:
    from clipmill.sources.image_files import find_pictures
    from clipmill.sources.python_rows import as_image

    if image := as_image(given):
        return [image.data]
    try:
        name = path_text(given)
    except ValueError:
        raise InputError(f"An image must be a path, bytes or a Pillow image, not a {type(given).__name__}.") from None
    return find_pictures([name])
