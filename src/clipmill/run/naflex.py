"""Settling a run's NaFlex options once its model is known, and refusing what cannot follow a NaFlex schedule."""

from clipmill.config.naflex import batch_sizes_of, training_seq_lens
from clipmill.config.train_config import TrainConfig
from clipmill.contracts import Json
from clipmill.data.training_data import TrainingData
from clipmill.errors import InputError
from clipmill.models.naflex import NAFLEX, takes_patches
from clipmill.options.base import refuse_changed
from clipmill.recipes.recipe import Recipe


def refuse_naflex_options(config: TrainConfig, recipe: Recipe) -> None:
    if not recipe.takes_patches:
        reason = f"does not apply to --recipe {config.recipe}, which needs images of a fixed size. Remove it."
        refuse_changed(config, ("use_naflex", "naflex_seq_lens"), reason)


def with_seq_lens(config: TrainConfig, architecture: Json, recipe: Recipe) -> TrainConfig:
    """A model that takes only patches trains at its own sequence length, unless the options give others."""
    if not takes_patches(architecture):
        return config
    if not recipe.takes_patches:
        raise InputError(
            f"--recipe {config.recipe} needs images of a fixed size, and {config.model} is a NaFlex model."
        )
    refuse_changed(config, ["views"], "cannot be combined with NaFlex. Remove it.")
    if training_seq_lens(config):
        return config
    return config.model_copy(update={"naflex_seq_lens": (architecture[NAFLEX]["seq_len"],)})


def refuse_lanes(config: TrainConfig, data: TrainingData) -> None:
    """Each lane fills fixed rows of the batch."""
    if data.in_lanes and batch_sizes_of(config).vary:
        raise InputError(
            "The lane order needs one batch size, and several NaFlex sequence lengths give several. "
            "Pass --data-order indexed without --stream, or give --naflex-seq-lens one length."
        )
