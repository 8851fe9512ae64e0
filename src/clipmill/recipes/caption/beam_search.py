"""Finding likely captions for a batch of pictures: greedily, or with a beam."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from clipmill.errors import InputError
from clipmill.models.captioning.parts import Decoder, State
from clipmill.recipes.caption.options import SearchOptions

_NOTHING = -1  # in place of the end token, and after it


def longest_caption(options: SearchOptions, context_length: int) -> int:
    """In tokens, without the start and the end."""
    room = context_length - 2
    if (longest := options.max_length or room) > room:
        raise InputError(f"--max-length {longest} is too long: the model's context holds captions of {room} tokens.")
    if options.min_length > longest:
        raise InputError(f"--min-length {options.min_length} is over the longest caption, of {longest} tokens.")
    return longest


@dataclass(frozen=True)
class Search:
    """A caption's score is its log-probability over its length to the power of `length_penalty`.

    Both count the end token, which a caption that reaches the longest length lacks.
    """

    decoder: Decoder
    start: int
    end: int
    unwritten: Sequence[int]
    context_length: int
    options: SearchOptions

    @torch.no_grad()
    def __call__(self, image: Tensor) -> list[list[int]]:
        """Each picture's tokens, without the start and the end."""
        return self.greedy(image) if self.options.beam_size == 1 else self.beam(image)

    def greedy(self, image: Tensor) -> list[list[int]]:
        written, pictures = self._blank(len(image), image), torch.arange(len(image), device=image.device)
        picture, tokens = self.decoder.read(image), torch.full_like(pictures, self.start)
        cache: State = {}
        for length in range(written.shape[1]):
            scores, cache = self._next(tokens, picture, cache, length)
            tokens = scores.argmax(1)
            going = (tokens != self.end).nonzero()[:, 0]
            if len(going) < len(pictures):
                pictures, tokens = pictures[going], tokens[going]
                picture, cache = _rows(picture, going), _rows(cache, going)
            if not len(pictures):
                break
            written[pictures, length] = tokens
        return _as_lists(written)

    def beam(self, image: Tensor) -> list[list[int]]:
        """A caption that has ended keeps its place in the beam until likelier ones push it out."""
        width, penalty, device = self.options.beam_size, self.options.length_penalty, image.device
        best, best_scores = self._blank(len(image), image), torch.full((len(image),), -torch.inf, device=device)
        longest, pictures = best.shape[1], torch.arange(len(image), device=device)
        picture = _rows(self.decoder.read(image), pictures.repeat_interleave(width))
        cache: State = {}
        # Pictures x width. All but the first place are empty, or the beam would fill with copies.
        totals = torch.full((len(image), width), -torch.inf, device=device).index_fill(1, pictures[:1], 0)
        tokens, written = torch.full_like(totals, self.start, dtype=torch.int64), best[:, None].repeat(1, width, 1)
        has_ended = torch.zeros_like(totals, dtype=torch.bool)
        for length in range(longest):
            scores, cache = self._next(tokens.flatten(), picture, cache, length)
            only_the_end = torch.full_like(scores[0], -torch.inf)
            only_the_end[self.end] = 0
            scores = torch.where(has_ended[..., None], only_the_end, scores.unflatten(0, totals.shape))
            totals, chosen = (totals[..., None] + scores).flatten(1).topk(width)
            parents, tokens = chosen // len(only_the_end), chosen % len(only_the_end)
            own = torch.arange(len(pictures), device=device)
            had_ended, has_ended, written = (
                has_ended.gather(1, parents),
                tokens == self.end,
                written[own[:, None], parents],
            )
            written[..., length] = tokens.masked_fill(has_ended, _NOTHING)

            is_complete = ~had_ended & (has_ended | (length == longest - 1))
            score, place = (totals / (length + 1) ** penalty).masked_fill(~is_complete, -torch.inf).max(1)
            is_better = score > best_scores[pictures]
            best_scores[pictures[is_better]], best[pictures[is_better]] = (
                score[is_better],
                written[own, place][is_better],
            )

            # Further tokens cannot raise a log-probability, so this is the most that an open caption may yet score.
            hope = totals.masked_fill(has_ended, -torch.inf).amax(1) / longest**penalty
            going = (hope > best_scores[pictures]).nonzero()[:, 0]
            if not len(going):
                break
            rows = (going[:, None] * width + parents[going]).flatten()
            picture, cache = _rows(picture, rows) if len(going) < len(pictures) else picture, _rows(cache, rows)
            pictures, totals, tokens, written, has_ended = (
                t[going] for t in (pictures, totals, tokens, written, has_ended)
            )
        return _as_lists(best)

    def _next(self, tokens: Tensor, picture: State, cache: State, length: int) -> tuple[Tensor, State]:
        """The log-probability of each token that may follow."""
        states, cache = self.decoder.step(tokens, picture, cache)
        scores = self.decoder.head(states).float().log_softmax(1)
        banned = {*self.unwritten, self.start} - {self.end} | (
            {self.end} if length < self.options.min_length else set()
        )
        scores[:, sorted(banned)] = -torch.inf
        return scores, cache

    def _blank(self, count: int, like: Tensor) -> Tensor:
        return like.new_full((count, longest_caption(self.options, self.context_length)), _NOTHING, dtype=torch.int64)


def _rows(state: State, rows: Tensor) -> State:
    return {name: tensor.index_select(0, rows) for name, tensor in state.items()}


def _as_lists(written: Tensor) -> list[list[int]]:
    return [[token for token in row if token != _NOTHING] for row in written.tolist()]
