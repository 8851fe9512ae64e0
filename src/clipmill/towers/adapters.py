"""Each library's own forward pass as a `Tower`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable

import open_clip
import torch
from open_clip.timm_model import TimmModel
from torch import Tensor, nn
from torch.utils.data import default_collate

from clipmill.contracts import Batch, Json
from clipmill.options.common import ExecutionOptions
from clipmill.towers.blocks import repeated_blocks
from clipmill.towers.normalize import Normalize
from clipmill.towers.tower import ImageModel, Side, Tower, compile_module
from clipmill.towers.transformers_towers import TransformersModel


def stack_images(images: Iterable[Tensor]) -> Batch:
    return {"images": default_collate(list(images))}


def padded_tokens(tokens: Tensor) -> Batch:
    return {"tokens": tokens}


class StockTower(nn.Module, Tower):
    """`module` holds the blocks, and its type selects a fast path."""

    is_sharded = False  # under FSDP, every rank must call the blocks equally often

    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Tensor], projection: nn.Module | None) -> None:
        super().__init__()
        self.module = module
        self.projection = projection or nn.Identity()
        self._forward = forward

    @abstractmethod
    def examples(self) -> Tensor:
        """A few samples for `collate`, to try the tower on."""

    def blocks(self) -> list[nn.Module]:
        return repeated_blocks(self.module)

    def compile_blocks(self, options: ExecutionOptions) -> None:
        compile_module(self.module, options)


class ImageTower(StockTower):
    def __init__(
        self,
        module: nn.Module,
        forward: Callable[[Tensor], Tensor],
        preprocess: Json,
        projection: nn.Module | None = None,
    ) -> None:
        super().__init__(module, forward, projection)
        self.collate = stack_images
        self.normalize = Normalize(preprocess)
        self._size = preprocess["size"]

    def pool(self, batch: Batch) -> Tensor:
        return self._forward(self.normalize(batch["images"]))

    def examples(self) -> Tensor:
        images = torch.randn(2, *self._size, 3, generator=torch.Generator().manual_seed(0), device="cpu")
        return images.to(next(self.module.parameters(), images).device)


class TextTower(StockTower):
    def __init__(
        self,
        module: nn.Module,
        forward: Callable[[Tensor], Tensor],
        tokens: Tensor,
        projection: nn.Module | None = None,
    ) -> None:
        super().__init__(module, forward, projection)
        self.collate = padded_tokens
        self._tokens = tokens

    def pool(self, batch: Batch) -> Tensor:
        return self._forward(batch["tokens"])

    def examples(self) -> Tensor:
        return self._tokens


class OpenClipTextTower(TextTower):
    """`CLIP` has the parts of its text tower as attributes of its own. The other classes keep them in `text`."""

    def __init__(self, model: open_clip.CLIP | open_clip.CustomTextCLIP | open_clip.CoCa, tokens: Tensor) -> None:
        is_inline = isinstance(model, open_clip.CLIP)
        super().__init__(model.transformer if is_inline else model.text, model.encode_text, tokens)
        self.text = model if is_inline else model.text


def stock_towers(model: ImageModel, preprocess: Json, tokens: Tensor) -> dict[Side, StockTower]:
    """`tokens` are example captions. A model of no known library has only an image tower."""
    if isinstance(model, TransformersModel):
        return {
            "image": ImageTower(model.vision_model, model.pool_image, preprocess, model.visual_projection),
            "text": TextTower(model.text_model, model.pool_text, tokens, model.text_projection),
        }
    visual = model.visual.trunk if isinstance(model.visual, TimmModel) else model.visual
    towers: dict[Side, StockTower] = {"image": ImageTower(visual, model.encode_image, preprocess)}
    if isinstance(model, open_clip.CLIP | open_clip.CustomTextCLIP | open_clip.CoCa):
        towers["text"] = OpenClipTextTower(model, tokens)
    return towers
