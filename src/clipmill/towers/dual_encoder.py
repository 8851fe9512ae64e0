"""A model's two encoders as training calls them: the fast route where it proves equal, else the stock one."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clipmill.contracts import FIXED, Batch
from clipmill.towers.blocks import repeated_blocks
from clipmill.towers.fast_open_clip import FastImageTower, FastTextTower, NotExactError
from clipmill.towers.normalize import Normalize, unit
from clipmill.towers.text_batches import bucket_captions, pack_captions
from clipmill.towers.transformers_towers import PROJECTIONS, projection_of

_PROBE_CAPTIONS = ["a", "a photo of two dogs on a beach", "very " * 600]
_TOLERANCE = 1e-4
_MOST_BUCKETS = 3


class Towers(nn.Module):
    """Build this while the model is on the CPU in float32, where the comparison is tight."""

    def __init__(
        self,
        model: Any,
        preprocess: Mapping[str, Any],
        tokenizer: Any,
        *,
        fast: bool,
        locked: Collection[str] = (),
        one_bucket: bool = False,
    ) -> None:
        """Under FSDP all ranks must call a tower equally often, and so need `one_bucket` of captions."""
        super().__init__()
        self.model = model
        self._locked = {f"{side}s" for side in locked}
        self._with_head = {f"{side}s" for side in locked if any(p.requires_grad for p in projection_of(model, side))}
        self._bucket: Callable[[Tensor], Batch] | None = None
        self.normalize = Normalize(preprocess)
        self.fast_image: FastImageTower | None = None
        self.fast_text: FastTextTower | None = None
        self.routes = {"image": "stock (--no-fast-towers)", "text": "stock (--no-fast-towers)"}
        if fast:
            images = torch.randn(2, 3, *preprocess["size"], generator=torch.Generator().manual_seed(0))
            tokens = tokenizer(_PROBE_CAPTIONS)
            self.fast_image = self._try("image", FastImageTower, lambda f: (f(images), model.encode_image(images)))
            self.fast_text = self._try(
                "text", FastTextTower, lambda f: (f(pack_captions(tokens, f.end_token)), model.encode_text(tokens))
            )
            if self.fast_text is None and hasattr(getattr(model, "text", None), "config"):  # a transformers encoder
                bucket = partial(bucket_captions, padding=int(tokens[0, -1]), most=1 if one_bucket else _MOST_BUCKETS)
                encode = model.encode_text
                self._bucket = self._try(
                    "text", lambda _: bucket, lambda f: (_over_captions(encode, f(tokens)), encode(tokens))
                )
                if self._bucket is None:
                    self.routes["text"] = "stock, because padding reaches its output"

    @property
    def arrange_text(self) -> Callable[[Tensor], Batch]:
        """What the loader applies to padded tokens. It holds no weights, so workers can be given it."""
        if self.fast_text is None:
            return self._bucket or _padded
        return partial(pack_captions, end_token=self.fast_text.end_token)

    def features(self, batch: Batch) -> dict[str, Tensor]:
        """`images` and `texts`. A locked tower comes last, so that a replay without it has the same dropout masks."""
        encoders = {"images": lambda: self.encode_images(batch["images"]), "texts": lambda: self.encode_text(batch)}
        found = {name: encode() for name, encode in encoders.items() if name not in self._locked}
        for name in sorted(self._locked):
            has_head = name in self._with_head
            fixed, encode = (f"pooled {name}", partial(self._pool, name, batch)) if has_head else (name, encoders[name])
            with torch.no_grad():
                found[fixed] = batch[FIXED + fixed] if FIXED + fixed in batch else encode()
            if has_head:
                found[name] = unit(getattr(self.model, PROJECTIONS[name.removesuffix("s")])(found[fixed]))
        return {name: found[name] for name in encoders} | found

    def encode_images(self, images: Tensor) -> Tensor:
        """From batch x height x width x RGB, in uint8 or already normalised, to unit vectors."""
        images = self.normalize(images)
        return unit(self.model.encode_image(images) if self.fast_image is None else self.fast_image(images))

    def encode_text(self, batch: Batch) -> Tensor:
        if self.fast_text is not None:
            return unit(self.fast_text(batch))
        return unit(_over_captions(self.model.encode_text, batch))

    def blocks(self) -> list[nn.Module]:
        """The repeated blocks of both towers, as their routes call them."""
        return [
            block for fast, stock in self._fast_and_stock() for block in repeated_blocks(fast.stack if fast else stock)
        ]

    def compile_blocks(self, **settings: Any) -> None:
        """Compile in place, which keeps the weights' names. Equal blocks share one graph."""
        # The blocks of both towers, with and without gradients, are all variants of one function.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        for fast, stock in self._fast_and_stock():
            for module in [stock] if fast is None else fast.stack.blocks:
                module.compile(dynamic=bool(self._bucket) and module is self.model.text, **settings)
        if self.fast_text is not None:
            self.fast_text.stack.rows_vary = True

    def _pool(self, name: str, batch: Batch) -> Tensor:
        if name == "images":
            return self.model.pool_image(self.normalize(batch["images"]))
        return _over_captions(self.model.pool_text, batch)

    def _fast_and_stock(self) -> list[tuple[FastImageTower | FastTextTower | None, nn.Module]]:
        stock_text = self.model.text if hasattr(self.model, "text") else self.model.transformer
        return [(self.fast_image, self.model.visual), (self.fast_text, stock_text)]

    def _try(self, name: str, build: Callable[[Any], Any], both_routes: Callable[[Any], tuple[Tensor, Tensor]]) -> Any:
        was_training = self.model.training
        try:
            tower = build(self.model)
            with torch.no_grad():
                self.model.eval()
                ours, theirs = both_routes(tower)
            if (error := float((ours - theirs).norm() / theirs.norm())) > _TOLERANCE:
                raise NotExactError(f"the fast route differs from it by {error:.1e}")
        except NotExactError as reason:
            self.routes[name] = f"stock, because {reason}"
            return None
        finally:
            self.model.train(was_training)
        self.routes[name] = "fast"
        return tower


def _over_captions(encode: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    """They are padded alike, or in buckets."""
    parts = [encode(tokens) for name, tokens in batch.items() if name.startswith("bucket/")]
    return torch.cat(parts).index_select(0, batch["order"]) if parts else encode(batch["tokens"])


def _padded(tokens: Tensor) -> Batch:
    return {"tokens": tokens}
