"""Dividing a global batch among ranks and micro-batches."""

from dataclasses import dataclass, replace
from typing import Self

from clipmill.distributed import split_evenly
from clipmill.errors import InputError


@dataclass(frozen=True)
class BatchSplit:
    global_size: int
    world_size: int
    micro_batches: int  # the same on every rank, or collectives inside the model would hang
    recompute: bool = False  # gradient checkpointing
    recomputed_share: float = 1.0  # of a fast tower's blocks, under gradient checkpointing
    kept_graphs: int = 1  # micro-batches whose first pass keeps its graph, so that they need no replay
    cached_prefixes: int = 0  # of the others, those that keep the output of their frozen blocks for the replay

    @classmethod
    def choose(cls, global_size: int, world_size: int, largest_micro_batch: int | None, at_least: int = 1) -> Self:
        if global_size < world_size * at_least:
            raise InputError(
                f"A global batch size of {global_size} is too small for {world_size} rank(s) with {at_least} "
                "micro-batch(es) each. Use fewer ranks or a lower --accum-freq, or a larger batch size in a new "
                "run."
            )
        most_rows = -(-global_size // world_size)
        needed = -(-most_rows // largest_micro_batch) if largest_micro_batch else 1
        return cls(global_size, world_size, min(max(at_least, needed), global_size // world_size))

    def resized(self, global_size: int) -> Self:
        """For a step with another batch size, in as many micro-batches."""
        return replace(self, global_size=global_size)

    @property
    def rank_sizes(self) -> list[int]:
        return [len(rows) for rows in split_evenly(range(self.global_size), self.world_size)]

    @property
    def largest_micro_batch(self) -> int:
        return -(-len(self.rows(0)) // self.micro_batches)

    def rows(self, rank: int) -> range:
        return split_evenly(range(self.global_size), self.world_size)[rank]

    def micro_rows(self, rank: int) -> list[range]:
        return split_evenly(self.rows(rank), self.micro_batches)

    def describe_memory_use(self) -> str:
        """To follow the estimate in the start-up summary."""
        text = ""
        if self.recompute:
            text += ", with gradient checkpointing"
        if self.recompute and self.recomputed_share < 1:
            text += f" for {self.recomputed_share:.0%} of a fast tower's blocks"
        if self.kept_graphs > 1:
            text += f"; {self.kept_graphs} micro-batches keep their activations"
        return text
