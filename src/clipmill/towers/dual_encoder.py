"""A model's two towers together, as recipes call them."""

from collections.abc import Collection

from torch import Tensor, nn

from clipmill.contracts import Batch, Json
from clipmill.towers.adapters import StockTower, stock_towers
from clipmill.towers.fast_paths import fast_path
from clipmill.towers.fast_tower import FastImageTower, FastTower
from clipmill.towers.frozen_part import FrozenPart
from clipmill.towers.normalize import Normalize, unit
from clipmill.towers.replay import once
from clipmill.towers.tower import ClipModel, NotExactError, Side, TextTokenizer, Tower, evaluation_mode

EXAMPLE_CAPTIONS = ["a", "a photo of two dogs on a beach", "very " * 600]


class Towers(nn.Module):
    """Each takes its fast path if it has one."""

    def __init__(
        self,
        model: ClipModel,
        preprocess: Json,
        tokenizer: TextTokenizer,
        *,
        fast: bool,
        locked: Collection[Side] = (),
        is_sharded: bool = False,
        recomputed_share: float = 1.0,
    ) -> None:
        super().__init__()
        self.model = model
        self.normalize = Normalize(preprocess)
        self.routes: dict[Side, str] = {}  # which path each tower takes, and why
        stock = stock_towers(model, preprocess, tokenizer(EXAMPLE_CAPTIONS))
        stock["text"].is_sharded = is_sharded
        stock["image"].to(model.logit_scale.device)  # its mean and deviation
        with evaluation_mode(model):
            self.image = self._choose("image", stock["image"], fast)
            self.text = self._choose("text", stock["text"], fast)
        for tower in (self.image, self.text):
            if isinstance(tower, FastTower):
                tower.recomputed_share = recomputed_share
        self._towers: dict[Side, Tower] = {"image": self.image, "text": self.text}
        self._locked = {
            side: FrozenPart(side, f"locked {side} tower", stock[side].module, tower.collate, tower.pool)
            for side, tower in self._towers.items()
            if side in locked
        }
        # Those whose outputs a run may cache. NaFlex images never come again, since --views refuses them.
        self.frozen_parts = [
            part for side, part in self._locked.items() if side == "text" or "naflex" not in preprocess
        ]
        if "image" not in locked and isinstance(self.image, FastImageTower):
            self.frozen_parts += filter(None, [self.image.frozen_prefix(stock["image"].module)])
        for part in self.frozen_parts:
            self._towers[part.side].collate = part.collate

    def features(self, batch: Batch) -> dict[str, Tensor]:
        """`images` and `texts`, as unit vectors."""
        return {"images": self.features_of("image", batch), "texts": self.features_of("text", batch)}

    def features_of(self, side: Side, batch: Batch) -> Tensor:
        """A locked tower runs once in a step, though a new projection after it may still train."""
        tower = self._towers[side]
        if side not in self._locked:
            return unit(tower.encode(batch))
        [pooled] = once(lambda: (self._locked[side](batch),), is_small=True)
        return unit(tower.projection(pooled))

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
