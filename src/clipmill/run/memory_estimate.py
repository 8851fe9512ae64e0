"""An upper bound on the memory that a rank needs at its peak."""

from dataclasses import dataclass
from functools import cached_property

import torch

from clipmill.config.naflex import naflex_schedule
from clipmill.engine.batch_split import BatchSplit
from clipmill.losses.tiles import gpu_tile_side, tile_side
from clipmill.models.footprint import Footprint
from clipmill.options.common import CommonOptions

GIB = 1 << 30
# torch and its libraries on the host; or CUDA's context, workspaces and NCCL's buffers on a GPU.
_LIBRARIES = GIB
_LIVE_TILES = 4
_LIVE_LARGEST_TENSORS = 3  # while a block runs, forwards or backwards
_MUON_COPIES = 5  # of the matrices of one shape, which it orthogonalizes together


@dataclass(frozen=True)
class MemoryModel:
    """In bytes. It assumes captions that fill the context, and so errs upwards where they are short."""

    footprint: Footprint
    config: CommonOptions
    device_type: str
    device_memory: int

    def peak(self, split: BatchSplit) -> int:
        optimizer_step = _MUON_COPIES * 4 * self.footprint.most_alike if self.config.opt == "muon" else 0
        return int(_LIBRARIES + self._state(split) + self._batch(split) + max(self._activations(split), optimizer_step))

    @cached_property
    def _growth(self) -> float:
        """NaFlex steps with short sequences have so many times the samples, though no more image tokens."""
        sizes = naflex.batch_sizes.sizes if (naflex := naflex_schedule(self.config)) else (1,)
        return max(sizes) / min(sizes)

    def _state(self, split: BatchSplit) -> int:
        model, config = self.footprint, self.config
        weights, gradients = 4 * model.parameters, 4 * model.trainable
        stored = weights + (12 if config.ema_decay else 8) * model.trainable  # with two moments, and the EMA
        state = stored + gradients
        if config.fsdp and split.world_size > 1:
            stored = weights + stored // split.world_size
            state = min(state, weights + state // split.world_size)  # evaluation gathers the whole weights
        elif split.world_size > 1 and split.micro_batches > 1:
            state += gradients  # until DDP reduces them, they lie beside its buckets
        if split.micro_batches > 1:
            state += 4 * model.largest_trainable  # a new gradient, before it is added
        if self.device_type == "cpu":
            state += stored  # the copy that a checkpoint is written from, while training goes on
        if model.teacher:
            state += (4 if config.precision == "fp32" else 6) * model.teacher.parameters
        return state

    def _batch(self, split: BatchSplit) -> int:
        """This step's pictures and the next one's; both towers' gathered features with their gradients; the logits."""
        rows = len(split.rows(0))
        pictures = 2 * rows * self.footprint.input_values * (4 if self.config.aug_cfg.use_timm else 1)
        if self.config.views and self.config.cache_features is not False:  # or their cached features
            pictures = max(pictures, 2 * rows * self.footprint.towers[0].frozen_prefix)
        split = split.resized(round(self._growth * split.global_size))
        rows = len(split.rows(0))
        features = 6 * 2 * 4 * split.global_size * self.footprint.embedding_width
        side = gpu_tile_side(self.device_memory) if self.device_type == "cuda" else tile_side(torch.device("cpu"))
        return pictures + features + _LIVE_TILES * 4 * min(side**2, rows * split.global_size)

    def _activations(self, split: BatchSplit) -> float:
        model = self.footprint
        share = split.recomputed_share if split.recompute else 0
        total = 0.0
        for number, tower in enumerate(model.towers):
            is_streamed = model.is_separable and number == 0
            rows = split.largest_micro_batch * (self._growth if number else 1)
            kept = (1 - share) * tower.kept + share * tower.kept_if_recomputed
            graph = rows * kept + ((1 - share) * tower.cast_weights if tower.kept else 0)
            total += graph if is_streamed else split.kept_graphs * graph
            total += 0 if is_streamed else split.cached_prefixes * rows * tower.frozen_prefix
            total += share * tower.cast_weights  # autocast's cache holds them until the forward pass ends
        towers = [*model.towers, *(model.teacher.towers if model.teacher else ())]
        growths = [1, *[self._growth] * (len(towers) - 1)]
        working = _LIVE_LARGEST_TENSORS * max(n * tower.largest for n, tower in zip(growths, towers, strict=True))
        if share:
            working += max(n * tower.kept_by_a_block for n, tower in zip(growths, model.towers, strict=False))
        return total + split.largest_micro_batch * working
