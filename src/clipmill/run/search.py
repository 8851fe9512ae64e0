"""`search`: the pictures of a store that match a text or a picture, by the store's own model."""

from collections.abc import Sequence

import torch
from PIL import Image

from clipmill.config.arguments import Names, PathName, public_function
from clipmill.config.layers import merge_layers
from clipmill.config.model_choice import Model, choose_model
from clipmill.curation.metadata import Metadata
from clipmill.curation.ranking import Hit, nearest_pictures
from clipmill.data.tokenization import tokenize
from clipmill.distributed import join_world
from clipmill.embeddings.store import Store
from clipmill.engine.precision import autocast, compute_dtype
from clipmill.errors import DamagedSampleError, InputError
from clipmill.images.decode import decode_image
from clipmill.images.visible import visible_rgb
from clipmill.models.built_model import BuiltModel
from clipmill.models.naflex import stacked_inputs
from clipmill.options.base import validated
from clipmill.options.model import ModelOptions
from clipmill.run.load import open_model
from clipmill.storage.urls import place_of


@public_function()
def search(
    store: PathName,
    *,
    text: str | None = None,
    image: PathName | Image.Image | None = None,
    k: int = 10,
    model: Model | None = None,
    pretrained: PathName | None = None,
    device: str = "auto",
    precision: str = "fp32",
    workers: int = 4,
    cache_dir: PathName | None = None,
    allow_import: Names = (),
) -> list[Hit]:
    """Find the images of a store that are nearest to a text or to an image, best first.

    Args:
        store: A folder that `embed` wrote, on disk or in a bucket.
        text: Find the images that match this text.
        image: Find the images that look like this file or Pillow image.
        k: The number of images to return.
        model: Where the model that made the store is now, if it has moved. That model embeds the query.
        pretrained: Where its file of weights is now, if it has moved.
        device: The device to run on: "auto", "cpu", "cuda" or "cuda:N".
        precision: The precision of the forward pass.
        workers: The number of files to read at once.
        cache_dir: The folder for downloaded models and tokenizers.
        allow_import: The import paths that a stored model may import.
    """
    if model is not None:
        model, _, _, allow_import = choose_model(model, allow_import=allow_import)
    config = merge_layers(("", {"device": device, "precision": precision, "workers": workers, "cache_dir": cache_dir}))
    if (text is None) == (image is None):
        raise InputError("Give either --text or --image.")
    if text is not None and not text.strip():
        raise InputError("--text is empty. Describe the images to find.")
    if k < 1:
        raise InputError(f"-k is {k}. Give at least 1.")
    opened = Store.open(place_of(store))
    picture = None if image is None else _read_picture(image, config.max_image_pixels)
    moved = {name: str(value) for name, value in {"model": model, "pretrained": pretrained}.items() if value}
    built = _model_of(opened, moved, config.cache_dir, allow_import)
    with join_world(config.device) as world, torch.no_grad(), autocast(world.device, compute_dtype(config.precision)):
        towers = built.model.to(world.device).eval()
        if picture is None:
            query = towers.encode_text(tokenize(built.tokenizer, [text or ""], [0]).to(world.device), normalize=True)
        else:
            query = towers.encode_image(stacked_inputs(built.transform, [picture], world.device), normalize=True)
    return nearest_pictures(Metadata.open(opened.folder), query[0].float().cpu().numpy(), k, config.workers)


def _read_picture(image: PathName | Image.Image, max_pixels: int) -> Image.Image:
    if isinstance(image, Image.Image):
        return visible_rgb(image)
    try:
        return Image.fromarray(decode_image(place_of(str(image)).read_bytes(), max_pixels))
    except (OSError, DamagedSampleError) as error:
        raise InputError(f"Cannot read --image {image}: {getattr(error, 'strerror', None) or error}.") from None


def _model_of(store: Store, moved: dict[str, str], cache_dir: str | None, allowed: Sequence[str]) -> BuiltModel:
    stored = store.info.model
    options = validated(ModelOptions, {**stored.options, **moved}, {})
    cure = "Say where that model is now with --model or --pretrained, or embed the data again"
    try:
        opened = open_model(options, cache_dir, ema=stored.ema, allowed=allowed)
    except InputError as error:
        raise InputError(f"{error}\n{store.folder} was made with {stored.options['model']}. {cure}.") from None
    if opened.describe().digest != stored.digest:
        raise InputError(f"{options.model} does not have the weights that {store.folder} was made with. {cure}.")
    return opened.built
