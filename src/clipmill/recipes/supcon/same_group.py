"""Whether a picture's nearest neighbours belong to its group."""

from dataclasses import dataclass
from typing import Self

import torch

from clipmill.evaluation.encoder import Encoder
from clipmill.evaluation.metrics import Scores, place_of_first_match
from clipmill.evaluation.retrieval import CUTOFFS, SCORES_IN_A_BLOCK, own_blocks
from clipmill.evaluation.task import RecognisedTask
from clipmill.options.common import CommonOptions
from clipmill.recipes.supcon.groups import GroupedSource, group_of, open_groups
from clipmill.recipes.supcon.options import SupconOptions
from clipmill.recipes.supcon.outfits import holds_groups
from clipmill.sources.records import Team
from clipmill.storage.urls import place_of

GROUP_RECALLS = tuple(f"group_recall@{k}" for k in CUTOFFS)


@dataclass(frozen=True)
class SameGroupTask(RecognisedTask):
    """Recall at k is the share of pictures with another of their group among their k nearest."""

    path: str
    source: GroupedSource

    @classmethod
    def open(cls, path: str, config: SupconOptions, team: Team) -> Self:
        section, most = config.val_section, config.val_num_samples
        return cls(path, open_groups(path, config, team, section=section, fewest=2, most_samples=most))

    @classmethod
    def for_data(cls, path: str, config: CommonOptions, team: Team, *, flag: str, is_asked: bool) -> Self | None:
        assert isinstance(config, SupconOptions)
        if is_asked or (flag == "--data" and (config.group_key or team.on_main(lambda: holds_groups(path, config)))):
            return cls.open(path, config, team)
        return None

    @property
    def name(self) -> str:
        return place_of(self.path).name

    @property
    def main_metric(self) -> str:
        return GROUP_RECALLS[0]

    @property
    def validation_samples(self) -> GroupedSource:
        return self.source

    def describe(self) -> str:
        return (
            f"same-group recall on {self.name}: {len(self.source):,} images in {len(self.source.starts) - 1:,} groups"
        )

    def _score(self, encoder: Encoder) -> Scores:
        world = encoder.world
        features, notes = encoder.images(self.name, self.source, group_of)
        groups, cutoffs = (torch.tensor(each, device=world.device) for each in (notes, CUTOFFS))
        found = torch.zeros(1 + len(CUTOFFS), dtype=torch.float64, device=world.device)
        for rows in own_blocks(len(features), SCORES_IN_A_BLOCK // len(features), world):
            block = slice(rows.start, rows.stop)
            scores, matches = features[block] @ features.T, groups[block, None] == groups
            scores.diagonal(rows.start).fill_(-torch.inf)
            matches.diagonal(rows.start).fill_(False)
            places = place_of_first_match(scores, matches)[matches.any(1)]  # its only partner may be unreadable
            found += torch.cat([places.new_tensor([len(places)]), (places[:, None] < cutoffs).sum(0)])
        asked, *hits = world.sum(found).tolist()
        return {name: count / asked if asked else None for name, count in zip(GROUP_RECALLS, hits, strict=True)}
