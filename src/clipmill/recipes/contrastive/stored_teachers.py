"""`--teacher-embeddings`: distillation from the views that `embed --views` stored, with no teacher in memory."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from clipmill.contracts import Batch, Objective
from clipmill.data.pair_transform import Pair, PairTransform
from clipmill.data.training_data import TrainingData
from clipmill.data.views import view_of, view_seed
from clipmill.embeddings.view_reader import ViewReader
from clipmill.embeddings.views import StoredViews, View
from clipmill.errors import DamagedSampleError, InputError
from clipmill.losses.distillation import Embedded
from clipmill.options.base import resolved
from clipmill.options.data import Augmentation
from clipmill.recipes.contrastive.distillation import TEACHER, Distillation, distilled
from clipmill.recipes.contrastive.options import ContrastiveOptions
from clipmill.recipes.recipe import Method
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Record, Team
from clipmill.sources.shard_set import is_dry_run
from clipmill.storage.node_cache import NodeCache
from clipmill.storage.urls import is_url

_SAMPLES_TO_JUDGE_BY = 32


class StoredDistillation(Distillation):
    def __init__(self, student: Objective, config: ContrastiveOptions, scales: Sequence[float]) -> None:
        super().__init__(student, config)
        self._scales = scales

    def teachers_in(self, features: dict[str, Tensor]) -> list[Embedded]:
        stored = (features[f"{TEACHER}{number}"].float() for number in range(len(self._scales)))
        return [Embedded(both[:, 0], both[:, 1], scale) for both, scale in zip(stored, self._scales, strict=True)]


@dataclass(frozen=True)
class WithStoredTeachers:
    """Its seeds are those of views. The rows of a batch are read together, so that neighbours share a request."""

    student: PairTransform
    teachers: Sequence[ViewReader]
    views: int

    def sample(self, record: Record, seed: int) -> tuple[Pair, View]:
        pair = self.student.sample(record, seed)
        return pair, View.of(record, view_of(seed, self.views), caption=pair[1])

    def collate(self, samples: Sequence[tuple[Pair, View]]) -> Batch:
        pairs, views = zip(*samples, strict=True)
        stored = (torch.from_numpy(teacher.read(views)) for teacher in self.teachers)
        return self.student.collate(pairs) | {f"{TEACHER}{number}": rows for number, rows in enumerate(stored)}


def with_stored_teachers(method: Method, config: ContrastiveOptions) -> Method:
    assert isinstance(method.transform, PairTransform)
    stores = stores_of(config)
    scales = config.distill_logit_scale or [resolved(each.store.info.model.logit_scale) for each in stores]
    scales = list(itertools.islice(itertools.cycle(scales), len(stores)))
    summary = {
        f"teacher {number}": f"{each.store.info.model.options['model']}, logit scale {scale:.4g}, "
        f"{config.views} of {each.count} view(s) in {each.store.folder}"
        for number, (each, scale) in enumerate(zip(stores, scales, strict=True), start=1)
    }
    objective = StoredDistillation(method.objective, config, scales)
    transform = WithStoredTeachers(method.transform, _readers(stores, config), resolved(config.views))
    return distilled(method, objective, transform, summary)


def stores_of(config: ContrastiveOptions) -> list[StoredViews]:
    return list(map(StoredViews.described_in, config.teacher_embeddings or ()))


def with_checked_stores(data: TrainingData, config: ContrastiveOptions, team: Team) -> TrainingData:
    """Refuses stores whose views are not the run's. A run resumes only with the same teachers."""

    def identities() -> str:
        stores = stores_of(config)
        for each in stores:
            each.require_finished()
            _check_views(each, config)
        return " ".join(each.identity for each in stores)

    return replace(data, joined={**data.joined, "--teacher-embeddings": team.on_main(identities)})


def check_some_samples(config: ContrastiveOptions, records: Iterator[Record]) -> None:
    """Stores of other data or captions show here, before the first step. The loader checks every later row."""
    read, views = PairReader.from_options(config), []
    for number, record in zip(itertools.cycle(range(resolved(config.views))), records, strict=False):
        with suppress(DamagedSampleError):
            views.append(View.of(record, number, caption=read(record, view_seed(record, number))[1]))
        if len(views) == _SAMPLES_TO_JUDGE_BY:
            break
    at_hand = [each for each in stores_of(config) if not (is_dry_run() and is_url(each.folder))]
    for reader in _readers(at_hand, config):
        reader.read(views)


def _readers(stores: Sequence[StoredViews], config: ContrastiveOptions) -> list[ViewReader]:
    return [ViewReader(each, NodeCache(config.shard_cache, config.shard_cache_gb)) for each in stores]


def _check_views(stored: StoredViews, config: ContrastiveOptions) -> None:
    folder, blurred = stored.store.folder, stored.store.info.data.options.get("blur_field")
    if resolved(config.views) > stored.count:
        raise InputError(f"--views {config.views} is more than the {stored.count} of {folder}. Lower it, or remove it.")
    for key in Augmentation.model_fields:
        if (theirs := getattr(stored.augmentation, key)) != (ours := getattr(config.aug_cfg, key)):
            raise InputError(
                f"{folder} was made with --aug-cfg {key}={theirs}, and this run has {key}={ours}. The student must see "
                "the crops that the teachers saw: give `embed` and `train` the same --aug-cfg."
            )
    if blurred != config.blur_field:
        made = f"with --blur-field {blurred}" if blurred else "without --blur-field"
        raise InputError(f"{folder} was made {made}. Train the same way, or embed again.")
