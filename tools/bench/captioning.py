"""What the key-value cache saves in writing captions, and what chunks of real tokens save in the loss.

python -m tools.bench.captioning
"""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmill.losses.token_loss import token_losses, usual_chunk
from clipmill.models.captioning.parts import Decoder, DecoderSizes
from clipmill.recipes.caption.beam_search import Search
from clipmill.recipes.caption.options import SearchOptions
from clipmill.recipes.caption.transformer import TransformerDecoder

# The decoder that goes with ViT-B-32, whose tower gives 50 vectors.
SIZES = DecoderSizes(vocabulary=10_000, image_width=768, context_length=77, width=512, layers=12, heads=8)
PICTURES, VECTORS, TOKENS = 4, 50, 16
LOSS_ROWS, LOSS_COLUMNS, LOSS_VOCABULARY = 64, 76, 49_408
REPEATS = 3


class Uncached(Decoder):
    def __init__(self, inner: Decoder) -> None:
        super().__init__()
        self.inner, self.head = inner, inner.head

    def forward(self, tokens: Tensor, image: Tensor) -> Tensor:
        return self.inner(tokens, image)


def median_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(REPEATS))


def captions_a_second(decoder: Decoder, beam_size: int) -> float:
    options = SearchOptions(beam_size=beam_size, min_length=TOKENS, max_length=TOKENS)
    search, image = Search(decoder, 0, 1, [], SIZES.context_length, options), torch.randn(PICTURES, VECTORS, 768)
    return PICTURES / median_seconds(lambda: search(image))


def loss_cost(is_chunked: bool) -> tuple[float, float]:
    """Seconds, and MiB at the peak. Call it in a process of its own."""
    head = nn.Linear(SIZES.width, LOSS_VOCABULARY)
    states = torch.randn(LOSS_ROWS, LOSS_COLUMNS, SIZES.width, requires_grad=True)
    targets = torch.randint(LOSS_VOCABULARY, states.shape[:2])
    targets[:, TOKENS:] = -100
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def loss() -> Tensor:
        if not is_chunked:
            return F.cross_entropy(head(states).flatten(0, 1), targets.flatten(), label_smoothing=0.1)
        real = targets >= 0
        return token_losses(head, states[real], targets[real], usual_chunk(LOSS_VOCABULARY), smoothing=0.1).mean()

    seconds = median_seconds(lambda: loss().backward())
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    # First, since a new process inherits the peak of this one's memory.
    for name, is_chunked in (("all logits at once", False), ("real tokens, in chunks", True)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(loss_cost, is_chunked).result()
        print(f"loss, {name}: {seconds:.1f} s, {peak:,.0f} MiB")
    decoder = TransformerDecoder(SIZES).eval()
    for beam_size in (1, 3):
        cached, plain = (captions_a_second(each, beam_size) for each in (decoder, Uncached(decoder)))
        print(f"beam of {beam_size}: {cached:.2f} captions/s with the cache, {plain:.2f} without")


if __name__ == "__main__":
    main()
