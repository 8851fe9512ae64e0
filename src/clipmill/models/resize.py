"""Bringing tensors that were saved at another image size or context length to a model's shapes.

Only tables of positions depend on those. Each is interpolated as the library of its tower does it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import open_clip
import torch
import torch.nn.functional as F
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import TextTransformer, VisionTransformer
from timm.layers import resize_rel_pos_bias_table
from torch import Tensor, nn

from clipmill.errors import InputError, listing
from clipmill.terminal import log
from clipmill.towers.tower import LibraryModule

Sides = tuple[int, int]  # height and width


@dataclass(frozen=True)
class Change:
    """What the tensors alone do not tell of a change of size."""

    saved_image_size: Sequence[int] | None = None  # without it, the old pictures are taken to be square
    kept_text_positions: int | None = None  # `--keep-text-positions`


_PLAIN_CHANGE = Change()


def resize_weights(
    model: nn.Module, weights: Mapping[str, Tensor], change: Change = _PLAIN_CHANGE
) -> dict[str, Tensor]:
    """`weights`, which have the model's names, with each table of positions at the model's size.

    All other tensors are passed on as they are; `refuse_other_shapes` checks those. Only the model's shapes are read,
    so it may be sharded, or on the meta device.
    """
    tables = position_tables(model)
    return {name: _resized(tables.get(name), tensor, change, is_moment=False) for name, tensor in weights.items()}


def resize_moments(
    model: nn.Module,
    moments: Mapping[str, Mapping[str, Tensor]],
    saved_weights: Mapping[str, Tensor],
    change: Change = _PLAIN_CHANGE,
) -> dict[str, dict[str, Tensor]]:
    """The same for an optimizer's state: by parameter, then by kind. `saved_weights` are not yet resized.

    A new moment is a weighted mean of old ones, with the same weights for every kind. So second moments stay
    non-negative, and Adam's steps stay as small as they were. A factored state is left out, and starts anew.
    """
    tables, resized = position_tables(model), {}
    for name, state in moments.items():
        table = tables.get(name)
        if table is None or not _differs(table, saved_weights[name], change):
            resized[name] = dict(state)
        elif all(each.shape in ((), saved_weights[name].shape) for each in state.values()):
            resized[name] = {kind: _resized(table, each, change, is_moment=True) for kind, each in state.items()}
    return resized


def refuse_other_shapes(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """For what `resize_weights` has returned."""
    misfits = [
        f"size mismatch for {name}: {list(weights[name].shape)} there, {list(own.shape)} here"
        for name, own in model.state_dict().items()
        if name in weights and weights[name].shape != own.shape and max(weights[name].numel(), own.numel()) > 1
    ]
    if misfits:
        raise InputError(
            f"The weights in {origin} have other shapes than this model's, and cannot be resized to them. "
            f"Check --model, --force-image-size and --force-context-length:{listing(misfits, 3)}"
        )


def judge_text_change(model: nn.Module, before: int, now: int, change: Change = _PLAIN_CHANGE) -> None:
    """Say what it does to a trained text tower that its context length goes from `before` to `now`."""
    table = next((each for each in position_tables(model).values() if isinstance(each, TextPositions)), None)
    if table is None or before == now:
        return
    if table.sees_padding:
        log.warning(
            f"This text tower was trained on {before} tokens, and its embeddings depend on the padding, as "
            f"SigLIP's do. At {now} tokens they all change, and it must be trained again. To keep them, use "
            f"{before} tokens."
        )
    elif not change.kept_text_positions and not (table.cuts and now < before):
        log.warning(
            f"Going from {before} to {now} tokens moves every text position, and so changes short captions too. "
            "Pass --keep-text-positions 20 to keep the first ones, as Long-CLIP does."
        )


def judge_saved_text(model: nn.Module, weights: Mapping[str, Tensor], change: Change) -> None:
    """The same for weights that are not yet resized."""
    for name, table in position_tables(model).items():
        if isinstance(table, TextPositions) and name in weights and _differs(table, weights[name], change):
            judge_text_change(model, table.length_of(weights[name].shape), table.length_of(table.shape), change)


@dataclass(frozen=True)
class PatchPositions:
    """A row for each cell of a grid, and further rows, such as a class token's, before or after those."""

    shape: torch.Size
    grid: Sides
    mode: str = "bicubic"
    antialias: bool = True
    cells_first: bool = False
    prefers_square: bool = False  # its grid need not have the pictures' proportions
    rounds: bool = False  # to the precision in which the table was saved

    def saved_grid(self, saved: Tensor, change: Change) -> Sides | None:
        cells = saved.shape[-2] - self.shape[-2] + math.prod(self.grid)
        side = math.isqrt(max(cells, 1))
        if self.prefers_square and side * side == cells:
            return side, side
        return _grid_of(cells, self.grid, change.saved_image_size)

    def resize(self, saved: Tensor, change: Change, is_moment: bool) -> Tensor:
        if (old := self.saved_grid(saved, change)) is None:
            return saved
        rows, count = saved.flatten(0, -2).float(), math.prod(old)
        first = 0 if self.cells_first else len(rows) - count
        cells = rows[first : first + count].reshape(1, *old, -1).permute(0, 3, 1, 2)
        mode, antialias = ("bilinear", True) if is_moment else (self.mode, self.antialias)
        cells = F.interpolate(cells, self.grid, mode=mode, antialias=antialias)
        table = torch.cat([rows[:first], cells[0].flatten(1).T, rows[first + count :]]).view(self.shape)
        return table.to(saved.dtype) if self.rounds else table


@dataclass(frozen=True)
class WindowOffsets(PatchPositions):
    """timm's attention bias for each offset within a window, as in Swin. Its interpolation is a weighted mean."""

    def resize(self, saved: Tensor, change: Change, is_moment: bool) -> Tensor:
        if (old := self.saved_grid(saved, change)) is None:
            return saved
        before, now = (((height + 1) // 2, (width + 1) // 2) for height, width in (old, self.grid))
        return resize_rel_pos_bias_table(saved.float(), now, tuple(self.shape), before)


@dataclass(frozen=True)
class TextPositions:
    """A row for each token of a caption."""

    shape: torch.Size
    leading: int = 0  # rows before the first token's: RoBERTa counts on from its padding
    trailing: int = 0  # rows after the last token's: CoCa's class token
    cuts: bool = False  # to become shorter, as transformers' models do when they are given fewer tokens
    sees_padding: bool = False  # if so, a caption's embedding depends on the context length

    def length_of(self, shape: torch.Size) -> int:
        return shape[0] - self.leading - self.trailing

    def resize(self, saved: Tensor, change: Change, is_moment: bool) -> Tensor:
        before, now = self.length_of(saved.shape), self.length_of(self.shape)
        leading, tokens, trailing = saved.split([self.leading, before, self.trailing])
        if now < before and (self.cuts or change.kept_text_positions):
            return torch.cat([leading, tokens[:now], trailing])
        if change.kept_text_positions:
            return torch.cat(
                [leading, _stretched(tokens.float(), now, change.kept_text_positions, is_moment), trailing]
            )
        spread = F.interpolate(saved[self.leading :].T[None], now + self.trailing, mode="linear")
        return torch.cat([leading, spread[0].T])


PositionTable = PatchPositions | TextPositions


def position_tables(model: nn.Module) -> dict[str, PositionTable]:
    """By their names in the model's state dict."""
    return {
        f"{prefix}.{name}".lstrip("."): table
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, table in _tables_of(module)
    }


def _tables_of(module: LibraryModule) -> Iterator[tuple[str, PositionTable]]:
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    if "open_clip" in libraries:
        yield from _open_clip_tables(module)
    elif "timm" in libraries:
        yield from _timm_tables(module)
    elif "transformers" in libraries:
        yield from _transformers_tables(module)
    elif name := getattr(module, "text_position_table", None):  # a recipe's own module names its table
        yield name, TextPositions(module.get_parameter(name).shape)


def _open_clip_tables(module: LibraryModule) -> Iterator[tuple[str, PositionTable]]:
    name = "positional_embedding"
    if isinstance(module, VisionTransformer):
        yield name, PatchPositions(module.positional_embedding.shape, module.grid_size, rounds=True)
    elif isinstance(module, ModifiedResNet) and hasattr(module.attnpool, name):
        shape = module.attnpool.positional_embedding.shape
        yield f"attnpool.{name}", PatchPositions(shape, module.grid_size, rounds=True)
    elif isinstance(module, open_clip.CLIP | TextTransformer):
        has_class_token = getattr(module, "cls_emb", None) is not None
        pooling = module.text_pool_type if isinstance(module, open_clip.CLIP) else module.pool_type
        is_unmasked = module.attn_mask is None and not getattr(module, "use_pad_mask", False)
        sees_padding = (is_unmasked or pooling == "last") and not has_class_token
        shape = module.positional_embedding.shape
        yield name, TextPositions(shape, trailing=int(has_class_token), sees_padding=sees_padding)


def _timm_tables(module: LibraryModule) -> Iterator[tuple[str, PositionTable]]:
    own = dict(module.named_parameters(recurse=False))
    grid = getattr(getattr(module, "patch_embed", None), "grid_size", None)
    if grid and "pos_embed" in own and own["pos_embed"].ndim == 3:
        yield "pos_embed", PatchPositions(own["pos_embed"].shape, tuple(grid))
    if (name := "relative_position_bias_table") in own and own[name].ndim == 2 and hasattr(module, "window_size"):
        yield name, WindowOffsets(own[name].shape, _offsets_within(module.window_size), prefers_square=True)


def _transformers_tables(module: LibraryModule) -> Iterator[tuple[str, PositionTable]]:
    is_text = hasattr(module, "token_embedding") or hasattr(module, "word_embeddings")
    for attribute in ("position_embedding", "position_embeddings"):
        held = getattr(module, attribute, None)
        name, table = (f"{attribute}.weight", held.weight) if isinstance(held, nn.Embedding) else (attribute, held)
        if not isinstance(table, nn.Parameter):
            continue
        if is_text:
            padding, is_siglip = getattr(held, "padding_idx", None), "Siglip" in type(module).__name__
            leading = 0 if padding is None else padding + 1
            yield name, TextPositions(table.shape, leading, cuts=True, sees_padding=is_siglip)
        elif table.ndim in (2, 3):
            side = math.isqrt(table.shape[-2])
            yield name, PatchPositions(table.shape, (side, side), antialias=False, prefers_square=True)
    if hasattr(module, name := "relative_position_bias_table") and hasattr(module, "num_relative_distance"):  # BEiT
        shape, offsets = getattr(module, name).shape, _offsets_within(module.window_size)
        yield name, PatchPositions(shape, offsets, "bilinear", antialias=False, cells_first=True, prefers_square=True)


def _differs(table: PositionTable, saved: Tensor, change: Change) -> bool:
    """In its positions, and in nothing else."""
    if saved.ndim != len(table.shape) or saved.shape[-1] != table.shape[-1]:
        return False
    return saved.shape != table.shape or (
        isinstance(table, PatchPositions) and table.saved_grid(saved, change) != table.grid
    )


def _resized(table: PositionTable | None, saved: Tensor, change: Change, *, is_moment: bool) -> Tensor:
    return table.resize(saved, change, is_moment) if table and _differs(table, saved, change) else saved


def _offsets_within(window: Sides) -> Sides:
    return 2 * window[0] - 1, 2 * window[1] - 1


def _grid_of(cells: int, new: Sides, image_size: Sequence[int] | None) -> Sides | None:
    """The grid of so many cells that suits the pictures best. None if it cannot be told."""
    grids = [(height, cells // height) for height in range(1, cells + 1) if cells % height == 0]
    if image_size and grids:
        aspect = image_size[0] / image_size[-1]
        return min(grids, key=lambda grid: abs(math.log(grid[0] / grid[1] / aspect)))
    if new in grids:
        return new
    square = [grid for grid in grids if grid[0] == grid[1]]
    alike = [grid for grid in grids if grid[0] * new[1] == grid[1] * new[0]]
    return next(iter(square + alike), None)


def _stretched(rows: Tensor, length: int, kept: int, is_moment: bool) -> Tensor:
    """Long-CLIP's way (arXiv:2403.15378). Past the last row, weights go on in a straight line."""
    if kept >= len(rows):
        raise InputError(f"--keep-text-positions {kept} leaves none of the {len(rows)} positions to stretch. Lower it.")
    places = kept + torch.arange(length - kept) * ((len(rows) - kept) / (length - kept))
    lower = places.long().clamp(max=len(rows) - 2)
    share = (places - lower).clamp(max=1) if is_moment else places - lower
    return torch.cat([rows[:kept], rows[lower] * (1 - share[:, None]) + rows[lower + 1] * share[:, None]])
