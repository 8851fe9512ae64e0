"""open_clip's CoCa: the contrastive loss, plus that of a decoder which writes the caption."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmill.contracts import Batch, Objective, Outputs
from clipmill.data.pair_transform import PairTransform
from clipmill.errors import InputError
from clipmill.losses.token_loss import next_tokens, token_losses, usual_chunk
from clipmill.models.built_model import BuiltModel
from clipmill.options.base import flag_of
from clipmill.recipes.contrastive.options import ContrastiveOptions
from clipmill.recipes.recipe import Method
from clipmill.towers.blocks import repeated_blocks
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.fast_open_clip import FastVisionTransformer
from clipmill.towers.normalize import Normalize, unit
from clipmill.towers.tower import LibraryModule
from clipmill.towers.transformers_towers import attention_mask


class Coca(Objective):
    """`contrastive` brings the joint loss and the care of the logit scale. Its own forward pass is not used."""

    one_row_per_sample = True

    def __init__(self, contrastive: Objective, built: BuiltModel, config: ContrastiveOptions) -> None:
        super().__init__()
        self.model: LibraryModule = built.model
        self.normalize = Normalize(built.preprocess)
        self._contrastive = (contrastive,)  # in a tuple, so that the model is registered once
        towers = contrastive.towers
        assert isinstance(towers, Towers)
        # The decoder reads every token of both towers. Only the image tower's fast path can give those.
        self.fast_image = towers.image if isinstance(towers.image, FastVisionTransformer) else None
        self._contrastive_weight = config.coca_contrastive_loss_weight
        self._losses = partial(
            token_losses,
            chunk=config.caption_loss_chunk_size or usual_chunk(_vocabulary_size(built.model)),
            weight=config.coca_caption_loss_weight,
            z_weight=config.caption_z_loss_weight,
        )

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"caption": batch["targets"].new_full((), len(batch["targets"]))}

    def forward(self, batch: Batch) -> Outputs:
        model = self.model
        if self.fast_image:
            images, image_vectors = self.fast_image.pool_with_tokens(batch)
        else:
            images, image_vectors = model._encode_image(self.normalize(batch["images"]), normalize=False)
        texts, text_vectors = model._encode_text(batch["tokens"], text_valid=batch.get("is_real"), normalize=False)
        features = {
            "images": unit(images),
            "texts": unit(texts),
            "scale": model.logit_scale.exp().expand(len(images)),
        }
        if "groups" in batch:
            features["groups"] = batch["groups"]
        if not torch.is_grad_enabled():  # the first pass of accumulation wants only the features
            return Outputs(features, {})
        # The decoder is causal, so what follows the longest caption cannot matter.
        states = model.text_decoder(image_vectors, text_vectors[:, : len(batch["columns"])], return_hidden=True)
        weight, bias = model.text_decoder.lm_head_params
        real = states.flatten(0, 1).index_select(0, batch["places"])
        losses = self._losses(partial(F.linear, weight=weight, bias=bias), real, batch["targets"])
        return Outputs(features, {"caption": losses.sum()})

    def joint_loss(self, features: dict[str, Tensor], rows: range) -> Tensor:
        return self._contrastive_weight * self._contrastive[0].joint_loss(features, rows)

    def sharding_units(self) -> Sequence[nn.Module]:
        if self.fast_image is None:
            return repeated_blocks(self.model)
        return [*self.fast_image.blocks(), *repeated_blocks(self.model.text), *repeated_blocks(self.model.text_decoder)]

    def after_update(self) -> None:
        self._contrastive[0].after_update()

    def gauges(self) -> dict[str, Tensor]:
        return self._contrastive[0].gauges()


def check_coca_options(config: ContrastiveOptions) -> None:
    for name in ("siglip", "distill_model", "teacher_embeddings"):
        if getattr(config, name):
            raise InputError(f"{flag_of(name)} does not apply to {config.model}, which trains with CoCa's losses.")


def with_caption_loss(method: Method, built: BuiltModel, config: ContrastiveOptions) -> Method:
    """The contrastive `method` of a CoCa model, with its decoder's loss added."""
    assert isinstance(method.transform, PairTransform)
    model: LibraryModule = built.model
    collate = partial(_collate_text, padding=model.pad_id, by_length=config.text_attention_mask)
    weights = config.coca_contrastive_loss_weight, config.coca_caption_loss_weight
    surprise = math.log(_vocabulary_size(model))
    return replace(
        method,
        objective=Coca(method.objective, built, config),
        transform=replace(method.transform, collate_text=collate),
        frozen_parts=(),  # the decoder reads every token of both towers
        chance_loss=lambda batch_size: weights[0] * math.log(batch_size) + weights[1] * surprise,
        summary={
            "image tower": method.summary["image tower"],
            "trainable": method.summary["trainable"],
            "loss": f"coca: {weights[0]:g} x contrastive + {weights[1]:g} x caption",
        },
    )


def _collate_text(tokens: Tensor, padding: int, by_length: bool) -> Batch:
    """open_clip's own tokenizer pads with a token that also stands for "!"."""
    is_real = attention_mask(tokens, padding).bool() if by_length else tokens != padding
    columns = torch.arange(max(1, int(attention_mask(tokens, padding).sum(1).max()) - 1))
    targets = next_tokens(tokens[:, columns + 1], is_real[:, columns + 1])
    return {"tokens": tokens, "columns": columns, **targets} | ({"is_real": is_real} if by_length else {})


def _vocabulary_size(model: LibraryModule) -> int:
    return len(model.text_decoder.lm_head_params[0])
