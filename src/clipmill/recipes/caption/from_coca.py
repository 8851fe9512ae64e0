"""A CoCa model as a captioner."""

import torch.nn.functional as F
from torch import Tensor, nn

from clipmill.models.built_model import BuiltModel
from clipmill.models.captioning.parts import Decoder
from clipmill.recipes.caption.captioner import Captioner
from clipmill.recipes.caption.tokenizers import RowTokenizer, WrappedTokenizer
from clipmill.towers.tower import LibraryModule


def as_captioner(built: BuiltModel, name: str) -> tuple[Captioner, RowTokenizer]:
    """It shares the model's weights."""
    inner: LibraryModule = built.tokenizer
    tokenizer, length = WrappedTokenizer(inner, inner.vocab_size, name), inner.context_length
    return Captioner(_Vectors(built.model), _Writer(built.model), tokenizer, length), RowTokenizer(tokenizer, length)


class _Vectors(nn.Module):
    def __init__(self, model: LibraryModule) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model._encode_image(images)[1]


class _Head(_Vectors):
    def forward(self, states: Tensor) -> Tensor:
        return F.linear(states, *self.model.text_decoder.lm_head_params)


class _Writer(Decoder):
    """open_clip's decoder keeps no cache, so each step reads the whole row again."""

    def __init__(self, model: LibraryModule) -> None:
        super().__init__()
        self.model, self.head = model, _Head(model)

    def forward(self, tokens: Tensor, image: Tensor) -> Tensor:
        vectors = self.model._encode_text(tokens, text_valid=tokens >= 0)[1]
        return self.model.text_decoder(image, vectors, return_hidden=True)
