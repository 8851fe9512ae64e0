"""A fast path for any text tower that masks its padding."""

from functools import partial

import torch
from torch import Tensor, nn

from clipmill.contracts import Batch
from clipmill.options.execution import ExecutionOptions
from clipmill.towers.adapters import TextTower
from clipmill.towers.text_batches import bucket_captions
from clipmill.towers.tower import Tower, compile_module

_MOST_BUCKETS = 3


class BucketedText(nn.Module, Tower):
    """Calls the stock tower on a few buckets of captions of similar length, each cut to its longest."""

    def __init__(self, stock: TextTower) -> None:
        super().__init__()
        self.stock, self.projection = stock, stock.projection
        padding = int(stock.examples()[0, -1])
        self.collate = partial(bucket_captions, padding=padding, most=1 if stock.is_sharded else _MOST_BUCKETS)

    def pool(self, batch: Batch) -> Tensor:
        parts = [self.stock.pool({"tokens": tokens}) for name, tokens in batch.items() if name.startswith("bucket/")]
        return torch.cat(parts).index_select(0, batch["order"])

    def blocks(self) -> list[nn.Module]:
        return self.stock.blocks()

    def compile_blocks(self, options: ExecutionOptions) -> None:
        compile_module(self.stock.module, options, dynamic=True)
