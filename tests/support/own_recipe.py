"""A recipe in one file, with a flag, a loss and a head of its own."""

import copy
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field
from torch import nn

from clipmill.extending import RECIPES, Objective, Options, Outputs


class MarginOptions(Options):
    margin: float = Field(0.2, ge=0, description="Margin of the hinge loss")
    head_sizes: list[int] = Field([8], description="Widths of the head's hidden layers")
    symmetric: bool = False
    power: Literal[1, 2] = 1
    weights: dict[str, float] = Field(default_factory=dict)


class Hinge(Objective):
    def __init__(self, towers, width, config):
        super().__init__()
        self.towers, self.margin = towers, config.margin
        [hidden] = config.head_sizes
        self.head = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))

    def forward(self, batch):
        features = self.towers.features(batch)
        return Outputs({"images": features["images"] + self.head(features["images"]), "texts": features["texts"]}, {})

    def joint_loss(self, features, rows):
        scores = features["images"][rows.start : rows.stop] @ features["texts"].T
        own = scores.diagonal(rows.start)[:, None]
        return (self.margin + scores - own).relu().sum() / len(features["texts"]) ** 2

    def sharding_units(self):
        return self.towers.blocks()


def build(config, built):
    method = RECIPES["contrastive"].build(config, built)
    objective = Hinge(method.objective.towers, built.model.embed_dim, config)
    return replace(method, objective=objective, chance_loss=lambda batch_size: config.margin)


RECIPE = replace(RECIPES["contrastive"], options=MarginOptions, build=build, choose_loss=lambda *_: "hinge")


class ClashingOptions(Options):
    dry_run: bool = False


class DemandingOptions(Options):
    margin: float
    temperature: float = 0.5

    @classmethod
    def recipe_defaults(cls, config):
        return {"lr": 0.25, "max_steps": 3}


class FocalOptions(Options):
    alpha: float = 0.25


FOCAL = replace(RECIPE, options=FocalOptions)
CLASHING = replace(RECIPE, options=ClashingOptions)
DEMANDING = replace(RECIPE, options=DemandingOptions)


class WithMomentum(Hinge):
    """A frozen copy follows the head. The scale is used where it gets no gradient."""

    def __init__(self, towers, width, config):
        super().__init__(towers, width, config)
        self.follower = copy.deepcopy(self.head).requires_grad_(False)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        features = super().forward(batch).features
        return Outputs(features | {"texts": self.follower(features["texts"])}, {})

    def joint_loss(self, features, rows):
        return self.scale * super().joint_loss(features, rows)

    def after_update(self):
        for slow, fast in zip(self.follower.parameters(), self.head.parameters(), strict=True):
            slow.lerp_(fast, 0.5)


def build_with_momentum(config, built):
    method = build(config, built)
    return replace(method, objective=WithMomentum(method.objective.towers, built.model.embed_dim, config))


MOMENTUM = replace(RECIPE, build=build_with_momentum)
