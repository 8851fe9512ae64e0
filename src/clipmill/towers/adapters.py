"""Each library's own forward pass as a `Tower`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import partial

import open_clip
import torch
from open_clip.timm_model import TimmModel
from torch import Tensor, nn
from torch.utils.data import default_collate

from clipmill.contracts import Batch, Json
from clipmill.options.execution import ExecutionOptions
from clipmill.towers.blocks import repeated_blocks
from clipmill.towers.normalize import Normalize
from clipmill.towers.patches import pad_patches
from clipmill.towers.tower import Collate, ImageModel, LibraryModule, Side, Tower, compile_module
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

    def example_batch(self, collate: Collate, size: int | None = None) -> Batch:
        """On the tower's device."""
        return self._on_device(collate(self.examples()[:size]))

    def check_batch(self, collate: Collate) -> Batch:
        """On which a fast path must give the stock output."""
        return self.example_batch(collate)

    def _on_device(self, batch: Batch) -> Batch:
        device = next(self.module.parameters(), torch.empty(0)).device
        return {name: tensor.to(device) for name, tensor in batch.items()}

    @property
    def recomputes(self) -> bool:
        """Whether its gradient checkpointing is on, under whichever name its library has for that."""
        names = ("grad_checkpointing", "gradient_checkpointing", "activation_checkpointing")
        return any(getattr(module, name, False) is True for module in self.module.modules() for name in names)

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
        self.image_size = preprocess["size"]

    def pool(self, batch: Batch) -> Tensor:
        return self._forward(self.normalize(batch["images"]))

    def examples(self) -> Tensor:
        return torch.randn(2, *self.image_size, 3, generator=torch.Generator().manual_seed(0), device="cpu")


class TimmTower(ImageTower):
    """open_clip puts a head of its own on timm's trunk."""

    def __init__(self, visual: TimmModel, forward: Callable[[Tensor], Tensor], preprocess: Json) -> None:
        super().__init__(visual.trunk, forward, preprocess)
        self.head: nn.Module = visual.head


class NaFlexTower(StockTower):
    """Takes grids of patches, and pads them as its library does."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Tensor], preprocess: Json, head: nn.Module | None = None
    ) -> None:
        """`head` is open_clip's on timm's trunk. Without one, the module is transformers'."""
        super().__init__(module, forward, None)
        self.collate = pad_patches
        self.normalize = Normalize(preprocess)
        self.head = head
        self._encode_inputs = forward
        self._seq_len, self._patch_size = preprocess["naflex"]["seq_len"], preprocess["naflex"]["patch_size"]

    def pool(self, batch: Batch) -> Tensor:
        return self._encode_inputs(self.library_inputs(batch))

    def library_inputs(self, batch: Batch) -> Batch:
        patches, valid = self.normalize.patches(batch["patches"]), batch["patch_valid"]
        if self.head is None:
            shapes = batch["patch_grids"]
            return {"pixel_values": patches.flatten(2), "pixel_attention_mask": valid.int(), "spatial_shapes": shapes}
        return {"patches": patches, "patch_coord": batch["patch_coord"], "patch_valid": valid}

    def examples(self) -> Tensor:
        return self._noise(2, 1, self._seq_len)

    def check_batch(self, collate: Collate) -> Batch:
        """Unsorted, with two of one length, and with sides that shrink and stretch any table of positions."""
        return self._on_device(collate([self._noise(*grid) for grid in ((2, 33), (3, 2), (17, 1), (2, 3))]))

    def _noise(self, *shape: int) -> Tensor:
        size, generator = self._patch_size, torch.Generator().manual_seed(0)
        return torch.randint(256, (*shape, size, size, 3), generator=generator, dtype=torch.uint8, device="cpu")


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
        self.text: LibraryModule = model if is_inline else model.text
        prefix = "text_" if is_inline else ""
        has_class_token = getattr(self.text, "cls_emb", None) is not None
        self.pooling: str | None = "last" if has_class_token else getattr(self.text, f"{prefix}pool_type", None)
        self.end_token: int | None = getattr(self.text, f"{prefix}eos_id") if self.pooling == "eos" else None


def stock_towers(model: ImageModel, preprocess: Json, tokens: Tensor) -> dict[Side, StockTower]:
    """`tokens` are example captions. A model of no known library has only an image tower."""
    if isinstance(model, TransformersModel):
        return {
            "image": NaFlexTower(model.vision_model, model.pool_image, preprocess)
            if "naflex" in preprocess
            else ImageTower(model.vision_model, model.pool_image, preprocess, model.visual_projection),
            "text": TextTower(model.text_model, model.pool_text, tokens, model.text_projection),
        }
    kind = TimmTower if isinstance(model.visual, TimmModel) else ImageTower
    # CoCa alone normalizes unless it is told not to.
    encode = partial(model.encode_image, normalize=False) if isinstance(model, open_clip.CoCa) else model.encode_image
    towers: dict[Side, StockTower] = {"image": kind(model.visual, encode, preprocess)}
    if "naflex" in preprocess and isinstance(model.visual, TimmModel):
        towers["image"] = NaFlexTower(model.visual.trunk, encode, preprocess, model.visual.head)
    if isinstance(model, open_clip.CLIP | open_clip.CustomTextCLIP | open_clip.CoCa):
        towers["text"] = OpenClipTextTower(model, tokens)
    return towers
