"""What a model that writes captions asks of its decoder and tokenizer, whoever wrote them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

# Named tensors, each with one row for every caption that is being written.
State = dict[str, Tensor]


@dataclass(frozen=True)
class DecoderSizes:
    """The first argument of a decoder's class."""

    vocabulary: int
    image_width: int  # of each vector that the encoder gives
    context_length: int  # the most tokens in a row
    # Those of the model's text tower, as a suggestion.
    width: int
    layers: int
    heads: int
    embedding_width: int | None = None  # what --word-vectors demand


class Decoder(nn.Module, ABC):
    """Predicts each next token. `forward` is enough; `read` and `step` make writing captions faster."""

    embedding: nn.Embedding
    head: nn.Module  # from states to logits. It is called in chunks, and never on padding

    @abstractmethod
    def forward(self, tokens: Tensor, image: Tensor) -> Tensor:
        """From batch x length and batch x vectors x `image_width`, to batch x length x the head's input.

        A state may depend only on the tokens up to its own. Padding comes last, so it needs no mask.
        """

    def read(self, image: Tensor) -> State:
        """What every step needs of the image, computed once."""
        return {"image": image}

    def step(self, tokens: Tensor, picture: State, cache: State) -> tuple[Tensor, State]:
        """Given each row's newest token, its state and the next `cache`, which is empty at first."""
        so_far = torch.cat([cache["tokens"], tokens[:, None]], dim=1) if cache else tokens[:, None]
        return self(so_far, picture["image"])[:, -1], {"tokens": so_far}


class Tokenizer(Protocol):
    """Between texts and token numbers.

    One that learns from the training captions also has `fit(captions)`, `save(folder)` and `load(folder)`.
    `unwritten`, if present, lists tokens that no caption may contain, such as that for unknown words.
    """

    @property
    def size(self) -> int: ...

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """Without `start` and `end`."""

    def decode(self, tokens: Sequence[int]) -> str: ...
