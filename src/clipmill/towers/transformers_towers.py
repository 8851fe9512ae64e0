"""Two transformers encoders behind open_clip's interface. The weights keep transformers' names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmill.contracts import Batch
from clipmill.towers.tower import ClipModel, evaluation_mode

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase
    from transformers.utils import ModelOutput


class TransformersModel(ClipModel):
    """CLIP, SigLIP, or a dual encoder."""

    def __init__(
        self,
        towers: tuple["PreTrainedModel", "PreTrainedModel"],
        projections: tuple[nn.Linear, nn.Linear] | None,
        logit_scale: nn.Parameter,
        logit_bias: nn.Parameter | None,
    ) -> None:
        super().__init__()
        self.vision_model, self.text_model = towers
        self.visual_projection: nn.Module = projections[0] if projections else nn.Identity()
        self.text_projection: nn.Module = projections[1] if projections else nn.Identity()
        self.logit_scale, self.logit_bias = logit_scale, logit_bias
        self.embed_dim = projections[0].out_features if projections else width_of(self.vision_model)
        self.mask_token: int | None = None  # padding that the text encoder must not attend to
        self.pools_first_token = False  # in place of the mean, if the text encoder has no pooled vector

    @property
    def visual(self) -> nn.Module:  # type: ignore[override]
        return self.vision_model

    @property
    def text(self) -> nn.Module:
        return self.text_model

    def pool_image(self, images: Tensor | Batch) -> Tensor:
        """A NaFlex model takes all the tensors that its image processor gives."""
        return _pooled(self.vision_model(**({"pixel_values": images} if isinstance(images, Tensor) else images)), None)

    def pool_text(self, tokens: Tensor) -> Tensor:
        mask = None if self.mask_token is None else attention_mask(tokens, self.mask_token)
        return _pooled(self.text_model(input_ids=tokens, attention_mask=mask), mask, self.pools_first_token)

    def encode_image(self, images: Tensor | Batch, normalize: bool = False) -> Tensor:
        features = self.visual_projection(self.pool_image(images))
        return F.normalize(features, dim=-1) if normalize else features

    def encode_text(self, tokens: Tensor, normalize: bool = False) -> Tensor:
        features = self.text_projection(self.pool_text(tokens))
        return F.normalize(features, dim=-1) if normalize else features

    def set_grad_checkpointing(self) -> None:
        for tower in (self.vision_model, self.text_model):
            recompute_activations(tower)


@dataclass(frozen=True)
class TransformersTokenizer:
    inner: "PreTrainedTokenizerBase"
    context_length: int

    def __call__(self, texts: str | Sequence[str]) -> Tensor:
        settings = {"padding": "max_length", "padding_side": "right", "truncation": True}
        rows = self.inner(
            [texts] if isinstance(texts, str) else list(texts), max_length=self.context_length, **settings
        )
        return torch.tensor(rows["input_ids"], dtype=torch.int64)


def recompute_activations(tower: "PreTrainedModel") -> None:
    if tower.supports_gradient_checkpointing:
        tower.config.use_cache = False
        renamed = getattr(tower, "activation_checkpointing_enable", None)
        (renamed or tower.gradient_checkpointing_enable)()
        tower.disable_input_require_grads()  # which would give frozen blocks a backward pass


def attention_mask(tokens: Tensor, padding: int) -> Tensor:
    """Up to the last token that is not padding, and at least the first."""
    mask = (tokens != padding).long().flip(1).cumsum(1).flip(1) > 0  # ONNX has no `cummax`
    return F.pad(mask[:, 1:].long(), (1, 0), value=1)


@torch.no_grad()
def width_of(tower: "PreTrainedModel") -> int:
    """Convolutional encoders each name their widths in another way, so a picture is passed through them."""
    if width := getattr(tower.config, "hidden_size", None):
        return width
    with evaluation_mode(tower):
        return _pooled(tower(pixel_values=torch.zeros(1, 3, 224, 224)), None).shape[1]


def _pooled(outputs: "ModelOutput", mask: Tensor | None, first_token: bool = False) -> Tensor:
    """The encoder's own pooling, or if it has none the mean of its tokens, or the first."""
    if getattr(outputs, "pooler_output", None) is not None:
        return outputs.pooler_output.flatten(1)
    states = outputs.last_hidden_state
    if first_token:
        return states[:, 0]
    if states.ndim == 4:
        return states.mean((2, 3))
    return states.mean(1) if mask is None else (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
