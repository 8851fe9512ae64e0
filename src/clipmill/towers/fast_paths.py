"""The registry of fast paths. Each uses the stock parameters, and is taken only if it gives the stock output."""

from collections.abc import Callable
from typing import Any

import torch

from clipmill.errors import first_line
from clipmill.towers.adapters import StockTower
from clipmill.towers.bucketed_text import BucketedText
from clipmill.towers.fast_naflex import FastNaFlexVit, FastSiglip2Vision
from clipmill.towers.fast_open_clip import FastVisionTransformer, fast_text_transformer
from clipmill.towers.fast_timm import FastTimmTransformer
from clipmill.towers.fast_transformers import FastClipVision, FastSiglipText, FastSiglipVision, PackedClipText
from clipmill.towers.tf32 import using_tf32
from clipmill.towers.tower import NotExactError, Side, Tower

FastPath = Callable[[Any], Tower]  # from whichever adapter its module has
# By the library and the class of a stock tower's module, or of a class that it inherits from.
FAST_PATHS: dict[Side, dict[str, FastPath]] = {
    "image": {
        "open_clip.VisionTransformer": FastVisionTransformer,
        "timm.VisionTransformer": FastTimmTransformer,
        "timm.Eva": FastTimmTransformer,
        "transformers.AltCLIPVisionModel": FastClipVision,
        "transformers.ChineseCLIPVisionModel": FastClipVision,
        "timm.NaFlexVit": FastNaFlexVit,
        "transformers.Siglip2VisionModel": FastSiglip2Vision,
        "transformers.CLIPVisionModel": FastClipVision,
        "transformers.MetaClip2VisionModel": FastClipVision,
        "transformers.SiglipVisionModel": FastSiglipVision,
    },
    "text": {
        "open_clip.Transformer": fast_text_transformer,
        "open_clip.TextTransformer": fast_text_transformer,
        "open_clip.HFTextEncoder": BucketedText,
        "transformers.CLIPTextModel": PackedClipText,
        "transformers.SiglipTextModel": FastSiglipText,
        "transformers.Siglip2TextModel": FastSiglipText,
        "transformers.PreTrainedModel": BucketedText,
    },
}
_TOLERANCE = 1e-4


def unchecked_fast_path(side: Side, stock: StockTower) -> Tower:
    """Raises `NotExactError` if the tower's structure rules one out."""
    names = (f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(stock.module).__mro__)
    build = next((FAST_PATHS[side][name] for name in names if name in FAST_PATHS[side]), None)
    if build is None:
        raise NotExactError(f"there is no fast path for a {type(stock.module).__name__}")
    try:
        return build(stock)
    except AttributeError as error:  # another release of the library has built it differently
        raise NotExactError(f"its structure is not the expected one ({error})") from None


@torch.no_grad()
def fast_path(side: Side, stock: StockTower) -> Tower:
    """Raises `NotExactError`. Call this in evaluation mode, in float32."""
    fast = unchecked_fast_path(side, stock)
    with using_tf32(False):
        theirs = stock.encode(stock.check_batch(stock.collate))
        try:
            ours = fast.encode(stock.check_batch(fast.collate))
        except (AttributeError, TypeError, RuntimeError) as error:
            raise NotExactError(f"the fast path fails on it ({first_line(error)})") from None
    if ours.shape != theirs.shape:
        raise NotExactError("the fast path gives another shape")
    if not (difference := float((ours - theirs).norm() / theirs.norm())) <= _TOLERANCE:
        raise NotExactError(f"the fast path differs from it by {difference:.1e}")
    return fast
