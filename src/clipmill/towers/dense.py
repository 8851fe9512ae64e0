"""An image tower's embedding of every cell of a picture, at any resolution, from the stock modules' own parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import open_clip
import torch
import torch.nn.functional as F
from open_clip.modified_resnet import ModifiedResNet
from open_clip.timm_model import TimmModel
from open_clip.transformer import VisionTransformer
from PIL import Image
from timm.layers import RotaryEmbeddingCat, build_rotary_pos_embed
from timm.models.convnext import ConvNeXt
from timm.models.eva import Eva, EvaAttention, EvaBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision.transforms.functional import normalize, to_tensor

from clipmill.errors import InputError
from clipmill.images.crop import fitted_size
from clipmill.images.visible import visible_rgb
from clipmill.towers.blocks import repeated_blocks
from clipmill.towers.normalize import unit
from clipmill.towers.roi_pool import pool_boxes, pool_selections, select_cells
from clipmill.towers.tower import LibraryModule

Grid = tuple[int, int]


class DenseTower(nn.Module, ABC):
    """Call it on normalized images, batch x RGB x height x width, whose sides are multiples of `stride`.

    It gives batch x embedding width x rows x columns: a unit vector for each cell, to be compared with text
    embeddings. It shares the model's parameters, and gradients reach them.
    """

    def __init__(self, visual: LibraryModule, stride: int) -> None:
        super().__init__()
        self.visual = visual
        self.stride = stride
        self.training = visual.training

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[2] % self.stride or images.shape[3] % self.stride:
            raise InputError(
                f"Dense features need batch x RGB x height x width, with sides that are multiples of {self.stride}, "
                f"not {tuple(images.shape)}. `canvas` makes such an image."
            )
        grid = images.shape[2] // self.stride, images.shape[3] // self.stride
        return unit(self._cells(images, grid)).unflatten(1, grid).permute(0, 3, 1, 2)

    def whole_cells(self, side: int) -> int:
        """The nearest side that cells fill exactly."""
        return max(1, (2 * side + self.stride) // (2 * self.stride)) * self.stride

    def canvas(self, image: Image.Image, side: int) -> tuple[Tensor, float]:
        """An image as training shows it: in the top left of a black square, of whole cells nearest to `side`.

        Also returns the factor from the image's pixels to the square's.
        """
        image, side = visible_rgb(image), self.whole_cells(side)
        height, width = fitted_size((image.height, image.width), (side, side))
        square = Image.new("RGB", (side, side))
        square.paste(image.resize((width, height), Image.Resampling.BICUBIC))
        settings = open_clip.get_model_preprocess_cfg(self)
        return normalize(to_tensor(square), settings["mean"], settings["std"]), side / max(image.size)

    def pool_boxes(self, cells: Tensor, boxes: Sequence[Tensor]) -> Tensor:
        """A unit vector for each box, given for each image as rows of left, top, right, bottom in input pixels."""
        _require_one_each(cells, boxes, "boxes")
        pictures = torch.cat([torch.full((len(own),), number) for number, own in enumerate(boxes)])
        sides = cells.new_tensor([cells.shape[3], cells.shape[2]] * 2) * self.stride
        return pool_boxes(cells, pictures.to(cells.device), torch.cat(list(boxes)).to(cells.device) / sides)

    def pool_masks(self, cells: Tensor, masks: Sequence[Tensor]) -> Tensor:
        """A unit vector for each mask, given for each image as masks x height x width, at its size or the input's.

        A mask that is too small to select a cell gives zeros.
        """
        _require_one_each(cells, masks, "masks")
        grid, pooled = (cells.shape[2], cells.shape[3]), [cells.new_zeros(0, cells.shape[1])]
        for own_cells, own in zip(cells, masks, strict=True):
            if len(own):
                selections = torch.stack([select_cells(mask, grid) for mask in own])
                pooled.append(pool_selections(own_cells, selections.to(cells.device)))
        return torch.cat(pooled)

    def blocks(self) -> list[nn.Module]:
        """The tower's repeated blocks."""
        return repeated_blocks(self.visual)

    def called_blocks(self) -> list[nn.Module]:
        """Those that are called as they are, and so can be compiled or sharded."""
        return self.blocks()

    def unused(self) -> list[nn.Module]:
        """The modules that only the pooled embedding needs."""
        return []

    @abstractmethod
    def _cells(self, images: Tensor, grid: Grid) -> Tensor:
        """Batch x cells x embedding width."""


class _DenseTransformer(DenseTower):
    """In the last block each token attends only to itself, so that it keeps to what is at its own place."""

    def called_blocks(self) -> list[nn.Module]:
        return self.blocks()[:-1]

    def _through(self, blocks: Sequence[nn.Module], tokens: Tensor, recompute: bool, **inputs: Tensor | None) -> Tensor:
        """All blocks. Returns the patches' tokens."""

        def call(block: Callable[..., Tensor], *arguments: object, **named: Tensor | None) -> Tensor:
            if recompute and torch.is_grad_enabled():
                return checkpoint(partial(block, **named), *arguments, use_reentrant=False)
            return block(*arguments, **named)

        *earlier, last = blocks
        for block in earlier:
            tokens = call(block, tokens, **inputs)
        return call(self._without_mixing, last, tokens[:, 1:])

    @abstractmethod
    def _without_mixing(self, block: LibraryModule, tokens: Tensor) -> Tensor: ...


class _DenseViT(_DenseTransformer):
    def _cells(self, images: Tensor, grid: Grid) -> Tensor:
        visual = self.visual
        positions = _resized_positions(visual.positional_embedding, visual.grid_size, grid)
        tokens = visual.ln_pre(_with_class_token(visual.conv1(images), visual.class_embedding, positions))
        tokens = self._through(visual.transformer.resblocks, tokens, visual.transformer.grad_checkpointing)
        return visual.ln_post(tokens) @ visual.proj

    def _without_mixing(self, block: LibraryModule, tokens: Tensor) -> Tensor:
        attention, width = block.attn, tokens.shape[-1]
        values = F.linear(block.ln_1(tokens), attention.in_proj_weight[-width:], attention.in_proj_bias[-width:])
        if attention.head_scale is not None:
            values = values * attention.head_scale.flatten().repeat_interleave(attention.head_dim)
        values = attention.out_proj(attention.ln_inner(values))
        tokens = tokens + block.ls_1(block.ln_attn(values) if hasattr(block, "ln_attn") else values)
        return tokens + block.ls_2(block.mlp(block.ln_2(tokens)))


class _DenseEva(_DenseTransformer):
    def unused(self) -> list[nn.Module]:
        attention = self.visual.trunk.blocks[-1].attn
        return [part for part in (attention.q_proj, attention.k_proj, attention.q_norm, attention.k_norm) if part]

    def _cells(self, images: Tensor, grid: Grid) -> Tensor:
        trunk = self.visual.trunk
        positions = _resized_positions(trunk.pos_embed[0], trunk.patch_embed.grid_size, grid)
        tokens = _with_class_token(trunk.patch_embed.proj(images), trunk.cls_token.flatten(), positions)
        rotations = trunk.rope and _rotations(trunk.rope, grid, images.device)
        tokens = self._through(trunk.blocks, trunk.norm_pre(tokens), trunk.grad_checkpointing, rope=rotations)
        return self.visual.head(trunk.head(trunk.fc_norm(trunk.norm(tokens))))

    def _without_mixing(self, block: LibraryModule, tokens: Tensor) -> Tensor:
        attention, normed = block.attn, block.norm1(tokens)
        if attention.qkv is None:
            values = attention.v_proj(normed)
        else:
            values = F.linear(normed, attention.qkv.weight.chunk(3)[2], attention.v_bias)
        tokens = tokens + block.drop_path1(_scaled(attention.proj(attention.norm(values)), block.gamma_1))
        return tokens + block.drop_path2(_scaled(block.mlp(block.norm2(tokens)), block.gamma_2))


class _DenseConvNeXt(DenseTower):
    def _cells(self, images: Tensor, grid: Grid) -> Tensor:
        trunk = self.visual.trunk
        each_alone = trunk.forward_features(images).permute(0, 2, 3, 1).flatten(0, 2)[..., None, None]
        return self.visual.head(trunk.forward_head(each_alone)).unflatten(0, (len(images), grid[0] * grid[1]))


class _DenseResNet(DenseTower):
    def unused(self) -> list[nn.Module]:
        return [self.visual.attnpool.q_proj, self.visual.attnpool.k_proj]

    def _cells(self, images: Tensor, grid: Grid) -> Tensor:
        visual, pool = self.visual, self.visual.attnpool
        cells = visual.layer4(visual.layer3(visual.layer2(visual.layer1(visual.stem(images)))))
        positions = _resized_positions(pool.positional_embedding, visual.grid_size, grid)[1:]
        return pool.c_proj(pool.v_proj(cells.flatten(2).transpose(1, 2) + positions))


def dense_tower(model: nn.Module, name: str = "This model", cure: str = "") -> DenseTower:
    """Raises `InputError`, with the model's `name` and any further `cure`, for a tower of another kind."""
    visual: LibraryModule = getattr(model, "visual", None)
    trunk: LibraryModule = visual.trunk if isinstance(visual, TimmModel) else None
    if isinstance(visual, ModifiedResNet):
        return _DenseResNet(visual, stride=32)
    if isinstance(visual, VisionTransformer):
        kind = "a ViT that pools by attention" if visual.attn_pool is not None else "a ViT with oblong patches"
        if visual.attn_pool is None and len(set(visual.patch_size)) == 1:
            return _DenseViT(visual, visual.patch_size[0])
    elif trunk is not None:
        kind = f"timm's {trunk.pretrained_cfg.get('architecture', type(trunk).__name__)}"
        if hasattr(visual.head, "pool"):
            kind += ", pooled by attention"
        elif isinstance(trunk, ConvNeXt):
            return _DenseConvNeXt(visual, visual.trunk.feature_info[-1]["reduction"])
        elif isinstance(trunk, Eva) and _is_plain_eva(trunk):
            return _DenseEva(visual, trunk.patch_embed.patch_size[0])
    else:
        kind = f"transformers' {type(visual).__name__}"
    raise InputError(
        f"{name} has no dense features: its image tower is {kind}. "
        f"They exist for open_clip's own ViTs and ResNets, and timm's EVA02 and ConvNeXt.{cure}"
    )


def _is_plain_eva(trunk: LibraryModule) -> bool:
    """timm builds several other families from the same class."""
    last, rope = trunk.blocks[-1], trunk.rope
    has_plain_tokens = trunk.cls_embed and trunk.pos_embed is not None and not trunk.no_embed_class
    has_plain_blocks = type(last) is EvaBlock and type(last.attn) is EvaAttention
    has_plain_rope = rope is None or (type(rope) is RotaryEmbeddingCat and not last.attn.rotate_half)
    is_gated = getattr(last.attn, "gate", None) is not None
    return has_plain_tokens and has_plain_blocks and has_plain_rope and not is_gated and trunk.attn_pool is None


def _resized_positions(table: Tensor, native: Sequence[int], grid: Grid) -> Tensor:
    """The first row is the class token's. Without antialiasing, as published; the libraries' own resizing has it."""
    if tuple(native) == grid:
        return table
    planes = table[1:].T.unflatten(1, tuple(native))[None]
    resized = F.interpolate(planes, grid, mode="bicubic", align_corners=False, antialias=False)
    return torch.cat([table[:1], resized[0].flatten(1).T])


def _with_class_token(patches: Tensor, class_token: Tensor, positions: Tensor) -> Tensor:
    tokens = patches.flatten(2).transpose(1, 2)
    return torch.cat([class_token.to(tokens.dtype).expand(len(tokens), 1, -1), tokens], dim=1) + positions


def _rotations(rope: RotaryEmbeddingCat, grid: Grid, device: torch.device) -> Tensor:
    """A grid of any size spans the coordinates of the reference grid."""
    names = ("dim", "temperature", "in_pixels", "ref_feat_shape", "grid_offset", "grid_indexing")
    settings = {name: getattr(rope, name) for name in names}
    return torch.cat(build_rotary_pos_embed(list(grid), device=device, **settings), dim=-1)


def _scaled(values: Tensor, scale: Tensor | None) -> Tensor:
    return values if scale is None else scale * values


def _require_one_each(cells: Tensor, given: Sequence[Tensor], what: str) -> None:
    if isinstance(given, Tensor) or len(given) != len(cells):
        raise InputError(f"Give a list with a tensor of {what} for each of the {len(cells)} image(s).")
