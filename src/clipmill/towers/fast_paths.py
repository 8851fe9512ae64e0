"""The registry of fast paths. Each uses the stock parameters, and is taken only if it gives the stock output."""

from collections.abc import Callable

import torch

from clipmill.towers.adapters import StockTower
from clipmill.towers.bucketed_text import BucketedText
from clipmill.towers.fast_open_clip import FastVisionTransformer, PackedTextTransformer
from clipmill.towers.tower import NotExactError, Side, Tower

# By the library and the class of a stock tower's module, or of a class that it inherits from.
FAST_PATHS: dict[Side, dict[str, Callable[..., Tower]]] = {
    "image": {
        "open_clip.VisionTransformer": FastVisionTransformer,
    },
    "text": {
        "open_clip.Transformer": PackedTextTransformer,
        "open_clip.TextTransformer": PackedTextTransformer,
        "open_clip.HFTextEncoder": BucketedText,
        "transformers.PreTrainedModel": BucketedText,
    },
}
_TOLERANCE = 1e-4


@torch.no_grad()
def fast_path(side: Side, stock: StockTower) -> Tower:
    """Raises `NotExactError`. Call this in evaluation mode on the CPU in float32, where the comparison is tight."""
    names = (f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(stock.module).__mro__)
    build = next((FAST_PATHS[side][name] for name in names if name in FAST_PATHS[side]), None)
    if build is None:
        raise NotExactError(f"there is no fast path for a {type(stock.module).__name__}")
    fast, samples = build(stock), stock.examples()
    ours, theirs = (tower.encode(tower.collate(samples)) for tower in (fast, stock))
    if (error := float((ours - theirs).norm() / theirs.norm())) > _TOLERANCE:
        raise NotExactError(f"the fast path differs from it by {error:.1e}")
    return fast
