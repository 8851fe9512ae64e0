"""A recipe in one file, with a flag, a loss and a head of its own. docs/extending.md shows the same."""

from dataclasses import replace

from pydantic import Field
from torch import nn

from clipmill.extending import RECIPES, Objective, Options, Outputs


class MarginOptions(Options):
    margin: float = Field(0.2, ge=0, description="Margin of the hinge loss")
    head_sizes: list[int] = Field([8], description="Widths of the head's hidden layers")
    symmetric: bool = False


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
    lr: float = 0.25


CLASHING = replace(RECIPE, options=ClashingOptions)
DEMANDING = replace(RECIPE, options=DemandingOptions)
