"""Image-text contrastive training, with CLIP's loss or SigLIP's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor, nn

from clipmill.contracts import Batch, FeaturePart, Json, Objective, Outputs
from clipmill.data.pair_transform import describe_pair
from clipmill.data.training_data import TrainingData, open_training_data
from clipmill.errors import InputError
from clipmill.evaluation.task_factory import hold_out_pairs, open_tasks
from clipmill.losses.clip import clip_loss
from clipmill.losses.matryoshka import matryoshka_loss
from clipmill.losses.siglip import siglip_loss
from clipmill.models.built_model import BuiltModel
from clipmill.models.factory import is_generative, read_architecture
from clipmill.models.footprint import Footprint
from clipmill.models.naflex import takes_patches
from clipmill.options.base import refuse_changed
from clipmill.options.matryoshka import require_within
from clipmill.recipes.contrastive.best_matches import best_matches
from clipmill.recipes.contrastive.coca import check_coca_options, with_caption_loss
from clipmill.recipes.contrastive.distillation import with_live_teacher
from clipmill.recipes.contrastive.grouped_pairs import survey_pairs, with_groups
from clipmill.recipes.contrastive.options import CocaOptions, ContrastiveOptions
from clipmill.recipes.contrastive.poor_choices import poor_choices
from clipmill.recipes.contrastive.stored_teachers import (
    check_some_samples,
    stores_of,
    with_checked_stores,
    with_stored_teachers,
)
from clipmill.recipes.recipe import Method, Recipe
from clipmill.recipes.shared.adapt import adapt, pair_transform
from clipmill.recipes.shared.teacher import teacher_footprint, teacher_options
from clipmill.sources.records import Record, Team
from clipmill.towers.dual_encoder import Towers


class Contrastive(Objective):
    one_row_per_sample = True

    def __init__(self, towers: Towers, *, siglip: bool, matryoshka_dims: Sequence[int] = ()) -> None:
        super().__init__()
        self.towers = towers
        self.siglip = self.is_separable = siglip
        self.matryoshka_dims = matryoshka_dims

    def forward(self, batch: Batch, part: FeaturePart | None = None) -> Outputs:
        features = {} if part == "columns" else {"images": self.towers.features_of("image", batch)}
        if part != "rows":
            features["texts"] = texts = self.towers.features_of("text", batch)
            features["scale"] = self.towers.model.logit_scale.exp().expand(len(texts))
            if self.siglip:
                features["bias"] = self.logit_bias.expand(len(texts))
            if "groups" in batch:
                features["groups"] = batch["groups"]
        return Outputs(features, {})

    @property
    def logit_bias(self) -> Tensor:
        assert self.towers.model.logit_bias is not None, "--siglip gives a model one"
        return self.towers.model.logit_bias

    def joint_loss(self, features: dict[str, Tensor], rows: range) -> Tensor:
        def loss(images: Tensor, texts: Tensor) -> Tensor:
            scale, groups = features["scale"][0], features.get("groups")
            if self.siglip:
                return siglip_loss(images, texts, scale, features["bias"][0], rows, groups=groups)
            return clip_loss(images, texts, scale, rows, groups=groups)

        return matryoshka_loss(loss, features["images"], features["texts"], self.matryoshka_dims)

    def sharding_units(self) -> list[nn.Module]:
        return self.towers.blocks()

    def after_update(self) -> None:
        self.towers.model.logit_scale.clamp_(0, math.log(100))

    def gauges(self) -> dict[str, Tensor]:
        bias = {"logit_bias": self.logit_bias.sum()} if self.siglip else {}
        return {"logit_scale": self.towers.model.logit_scale.exp().sum(), **bias}


def _choose_loss(config: ContrastiveOptions, architecture: Json) -> str:
    if takes_patches(architecture):
        refuse_changed(config, ("distill_model", "teacher_embeddings"), "cannot be combined with NaFlex. Remove it.")
        if is_generative(architecture):
            raise InputError(
                f"{config.model} is a CoCa model, which needs images of a fixed size. Remove --use-naflex."
            )
    if is_generative(architecture):
        check_coca_options(config)
        return "coca"
    refuse_changed(config, CocaOptions.model_fields, "belongs to CoCa models. Remove it.")
    if config.distill_model:
        read_architecture(teacher_options(config), cache_dir=config.cache_dir)
    return "siglip" if config.siglip else "clip"


def _open_data(config: ContrastiveOptions, team: Team) -> TrainingData:
    data = open_training_data(config, team)
    return with_checked_stores(data, config, team) if config.teacher_embeddings else data


def _survey(config: ContrastiveOptions, read_some: Callable[[], Iterator[Record]]) -> dict[str, str]:
    if config.teacher_embeddings:
        check_some_samples(config, read_some())
    return survey_pairs(config, read_some)


def _build(config: ContrastiveOptions, built: BuiltModel) -> Method:
    method = _method(config, built)
    if is_generative(built.architecture):
        method = with_caption_loss(method, built, config)
    if config.distill_model:
        method = with_live_teacher(method, config)
    if config.teacher_embeddings:
        method = with_stored_teachers(method, config)
    return with_groups(_with_widths_in_summary(method, config, built.model.embed_dim), config)


def _with_widths_in_summary(method: Method, config: ContrastiveOptions, width: int) -> Method:
    require_within(config.matryoshka_dims, width)
    shorter = ", ".join(str(each) for each in config.matryoshka_dims if each < width)
    if config.matryoshka_dims and not shorter:
        raise InputError(f"--matryoshka-dims {width} is this model's full width. Add smaller widths, or remove it.")
    line = {"matryoshka": f"the mean loss over the leading {shorter} and all {width} dimensions"} if shorter else {}
    return replace(method, summary=method.summary | line)


def _method(config: ContrastiveOptions, built: BuiltModel) -> Method:
    adapted = adapt(built, config)
    objective = Contrastive(adapted.towers, siglip=bool(config.siglip), matryoshka_dims=config.matryoshka_dims)
    transform = pair_transform(config, built, adapted.towers)
    chance_loss = _siglip_chance_loss if config.siglip else math.log
    frozen = adapted.towers.frozen_parts
    return Method(objective, transform, adapted.parameter_groups, chance_loss, adapted.summary, frozen_parts=frozen)


def _siglip_chance_loss(batch_size: int) -> float:
    """That of a model which gives every pair the probability 1 / batch."""
    return math.log(batch_size) + (batch_size - 1) * math.log(batch_size / max(1, batch_size - 1))


def _footprint(config: ContrastiveOptions, model: Footprint) -> Footprint:
    teacher, stores = teacher_footprint(config, config.cache_dir), stores_of(config)
    width = model.embedding_width + sum(each.width for each in stores)
    is_separable = bool(config.siglip) and not teacher and not stores
    return model._replace(teacher=teacher, embedding_width=width, is_separable=is_separable)


RECIPE: Recipe[ContrastiveOptions] = Recipe(
    _choose_loss,
    _open_data,
    open_tasks,
    _build,
    describe_pair,
    illustrate=best_matches,
    options=ContrastiveOptions,
    footprint=_footprint,
    survey=_survey,
    hold_out=hold_out_pairs,
    warnings=poor_choices,
    takes_patches=True,
)
