"""The types through which clipmill sees a model, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from clipmill.contracts import Batch
from clipmill.options.execution import ExecutionOptions
from clipmill.torch_private import allow_compiled_variants, keep_graph_whole_under_ddp

Side = Literal["image", "text"]
LibraryModule = Any  # a module of open_clip, timm or transformers, whose attributes have no types
# From a list of images (height x width x RGB) or a matrix of tokens. It holds no weights, so loaders can run it.
Collate = Callable[..., Batch]


class ImageModel(nn.Module, ABC):
    """The least that a model has."""

    visual: nn.Module

    @abstractmethod
    def encode_image(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def set_grad_checkpointing(self) -> None: ...


class ClipModel(ImageModel):
    """open_clip's interface. Its own models have it without inheriting from this."""

    embed_dim: int
    logit_scale: nn.Parameter
    logit_bias: nn.Parameter | None

    @abstractmethod
    def encode_image(self, images: Tensor | Batch, normalize: bool = False) -> Tensor: ...

    @abstractmethod
    def encode_text(self, tokens: Tensor, normalize: bool = False) -> Tensor: ...


class TextTokenizer(Protocol):
    @property
    def context_length(self) -> int: ...

    def __call__(self, texts: list[str]) -> Tensor:
        """A row for each text, padded to the context length."""


class Tower(Protocol):
    """One encoder as training calls it: the library's own forward pass, or a fast path that gives the same."""

    collate: Collate  # a batch may have any number of tensors, under names that the other tower does not use
    projection: nn.Module  # the last step, if it is a module of its own

    def pool(self, batch: Batch) -> Tensor:
        """One vector for each sample, before `projection`."""

    def encode(self, batch: Batch) -> Tensor:
        return self.projection(self.pool(batch))

    def blocks(self) -> list[nn.Module]:
        """The repeated modules that `encode` calls, which FSDP shards one by one."""

    def compile_blocks(self, options: ExecutionOptions) -> None:
        """In place, which keeps the weights' names."""


class NotExactError(Exception):
    """A tower's architecture rules a fast path out. The message says how."""


def compile_module(module: nn.Module, options: ExecutionOptions, dynamic: bool | None = False) -> None:
    allow_compiled_variants(64)  # the blocks of both towers, with and without gradients, are variants of one function
    module.compile(backend=options.torchcompile_backend, mode=options.torchcompile_mode, dynamic=dynamic)


def compile_block(block: nn.Module, options: ExecutionOptions, dynamic: bool | None = False) -> None:
    """DDP can reduce gradients between two blocks, so only a whole tower's graph is worth cutting for it."""
    compile_module(block, options, dynamic)
    keep_graph_whole_under_ddp(block)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)
