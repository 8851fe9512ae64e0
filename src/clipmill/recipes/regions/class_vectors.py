"""A unit vector for each class of a region method: read from a file, or embedded from its name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipmill.errors import InputError
from clipmill.evaluation.encoder import Encoder
from clipmill.evaluation.zeroshot import usable_templates
from clipmill.recipes.regions.class_names import Vocabulary, read_embeddings


@dataclass(frozen=True)
class ClassVectors:
    names: Sequence[str]  # empty if only the stored rows are known
    templates: Sequence[str]
    stored: NDArray[np.float32] | None
    origin: str  # the flag and the file of those

    @classmethod
    def open(cls, classes: Vocabulary | None, templates: Sequence[str], file: str | None, flag: str) -> Self:
        stored = read_embeddings(file) if file else None
        if stored is not None and classes and len(stored) != len(classes.names):
            raise InputError(
                f"{flag} {file} has {len(stored):,} rows, but {classes.origin} has {len(classes.names):,} classes. "
                "It needs a row for each, in ascending category id."
            )
        return cls(classes.names if classes else (), usable_templates(templates), stored, f"{flag} {file}")

    def __len__(self) -> int:
        return len(self.names if self.stored is None else self.stored)

    def require_width(self, width: int, model: str) -> None:
        if self.stored is not None and self.stored.shape[1] != width:
            raise InputError(
                f"{self.origin} has rows of {self.stored.shape[1]:,} numbers, but {model} embeds in {width:,}. "
                "Compute them with its own text tower, or leave the flag out to have that done."
            )

    def for_model(self, encoder: Encoder) -> Tensor:
        """On all ranks together, while the encoder is evaluating."""
        self.require_width(encoder.model.embed_dim, "the model")
        if self.stored is None:
            return encoder.class_vectors(self.names, self.templates)
        return torch.from_numpy(self.stored).to(encoder.world.device)
