"""An encoder and a decoder as one model."""

from pydantic import ValidationError
from torch import Tensor, nn

from clipmill.errors import InputError
from clipmill.models.captioning.parts import Decoder, Tokenizer
from clipmill.recipes.caption.beam_search import Search
from clipmill.recipes.caption.options import SearchOptions
from clipmill.towers.tower import ImageModel


class Captioner(ImageModel):
    """Its two parts have the names that CoCa gives them."""

    def __init__(self, encoder: nn.Module, decoder: Decoder, tokenizer: Tokenizer, context_length: int) -> None:
        super().__init__()
        self.visual, self.text_decoder = encoder, decoder
        self.context_length = context_length
        self._special = tokenizer.start, tokenizer.end, list(getattr(tokenizer, "unwritten", ()))

    def encode_image(self, images: Tensor) -> Tensor:
        """From normalised pictures to batch x vectors x width."""
        return as_vectors(self.visual(images))

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        """The state after each token. `text_decoder.head` turns those into the logits of the next."""
        return self.text_decoder(tokens, self.encode_image(images))

    def generate(self, images: Tensor, **options: float | None) -> list[list[int]]:
        """Each picture's tokens. The options are `beam_size`, `min_length`, `max_length` and `length_penalty`."""
        try:
            search = self.search(SearchOptions.model_validate(options))
        except ValidationError as error:
            raise InputError(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
        return search(self.encode_image(images))

    def search(self, options: SearchOptions) -> Search:
        return Search(self.text_decoder, *self._special, self.context_length, options)

    def set_grad_checkpointing(self) -> None:
        for part in (self.visual, self.text_decoder):
            getattr(part, "set_grad_checkpointing", lambda: None)()

    def sharding_units(self) -> list[nn.Module]:
        parts = self.visual, self.text_decoder
        return [unit for part in parts for unit in getattr(part, "sharding_units", tuple)()]


def as_vectors(features: object) -> Tensor:
    """An encoder may give a row of vectors, a map with its channels first, or one vector."""
    if not isinstance(features, Tensor) or not 2 <= features.ndim <= 4:
        found = f"the shape {list(features.shape)}" if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise InputError(f"--encoder gives {found}. It must give a tensor of batch x vectors x width.")
    if features.ndim == 4:
        return features.flatten(2).transpose(1, 2)
    return features if features.ndim == 3 else features[:, None]
