"""A model's two towers together, as recipes call them."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from clipmill.contracts import FIXED, Batch, Json
from clipmill.towers.adapters import StockTower, stock_towers
from clipmill.towers.fast_paths import fast_path
from clipmill.towers.normalize import Normalize, unit
from clipmill.towers.tower import ClipModel, NotExactError, Side, TextTokenizer, Tower, evaluation_mode

EXAMPLE_CAPTIONS = ["a", "a photo of two dogs on a beach", "very " * 600]


class Towers(nn.Module):
    """Each takes its fast path if it has one. Build this while the model is on the CPU in float32."""

    def __init__(
        self,
        model: ClipModel,
        preprocess: Json,
        tokenizer: TextTokenizer,
        *,
        fast: bool,
        locked: Collection[Side] = (),
        is_sharded: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.normalize = Normalize(preprocess)
        self.routes: dict[Side, str] = {}  # which path each tower takes, and why
        self._locked = locked
        stock = stock_towers(model, preprocess, tokenizer(EXAMPLE_CAPTIONS))
        stock["text"].is_sharded = is_sharded
        with evaluation_mode(model):
            self.image = self._choose("image", stock["image"], fast)
            self.text = self._choose("text", stock["text"], fast)

    def features(self, batch: Batch) -> dict[str, Tensor]:
        """`images` and `texts`. A locked tower comes last, so that a replay without it has the same dropout masks."""
        towers: dict[Side, Tower] = {"image": self.image, "text": self.text}
        features: dict[str, Tensor] = {}
        for side in sorted(towers, key=lambda side: side in self._locked):
            if side in self._locked:
                features |= _locked_features(towers[side], f"{side}s", batch)
            else:
                features[f"{side}s"] = unit(towers[side].encode(batch))
        return {"images": features["images"], "texts": features["texts"]} | features

    def encode_images(self, images: Tensor) -> Tensor:
        """From batch x height x width x RGB, in uint8 or already normalized, to unit vectors."""
        return unit(self.image.encode({"images": images}))

    def encode_text(self, batch: Batch) -> Tensor:
        return unit(self.text.encode(batch))

    def blocks(self) -> list[nn.Module]:
        return [*self.image.blocks(), *self.text.blocks()]

    def _choose(self, side: Side, stock: StockTower, fast: bool) -> Tower:
        self.routes[side] = "fast" if fast else "stock (--no-fast-towers)"
        try:
            return fast_path(side, stock) if fast else stock
        except NotExactError as reason:
            self.routes[side] = f"stock, because {reason}"
            return stock


def _locked_features(tower: Tower, name: str, batch: Batch) -> dict[str, Tensor]:
    """A replay finds the frozen part's output in the batch. Only a new projection may still train."""
    trains_projection = any(parameter.requires_grad for parameter in tower.projection.parameters())
    fixed = f"pooled {name}" if trains_projection else name
    if (output := batch.get(FIXED + fixed)) is None:
        with torch.no_grad():
            output = tower.pool(batch) if trains_projection else unit(tower.encode(batch))
    return {fixed: output, name: unit(tower.projection(output))} if trains_projection else {name: output}
