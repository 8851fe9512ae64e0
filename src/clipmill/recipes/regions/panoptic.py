"""Zero-shot classification of annotated segments, embedded three ways: by box, by mask and as a crop."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipmill.contracts import Batch, Damage
from clipmill.data.workers import Loaded, load_in_order
from clipmill.errors import DamagedSampleError, InputError
from clipmill.evaluation.encoder import Encoder, report_left_out
from clipmill.evaluation.metrics import Scores, place_of_first_match, shares_by_group
from clipmill.evaluation.task import RecognisedTask
from clipmill.images.decode import decode_image
from clipmill.options.common import CommonOptions
from clipmill.recipes.regions import PACKAGE
from clipmill.recipes.regions.annotations import add_regions, list_pictures, regions_of, segments_of
from clipmill.recipes.regions.class_vectors import ClassVectors
from clipmill.recipes.regions.coco import read_coco
from clipmill.recipes.regions.options import DEFAULT_CANVAS, RegionOptions, box_sides
from clipmill.recipes.regions.transform import (
    canvas_of,
    crops_of,
    enlarged,
    has_usable_area,
    join_pictures,
    shares_of_canvas,
)
from clipmill.sources.records import Head, Record, Source, Team
from clipmill.storage.urls import place_of
from clipmill.terminal import progress
from clipmill.towers.dense import DenseTower, dense_tower
from clipmill.towers.normalize import Normalize
from clipmill.towers.roi_pool import pool_boxes, pool_selections, select_cells

_WAYS = ("box", "mask", "crop")
_KINDS = {"things": True, "stuff": False}
_CUTOFFS = (1, 5)
REGION_METRICS = tuple(f"{way}_{kind}_top{k}" for way in _WAYS for kind in _KINDS for k in _CUTOFFS)

_MOST_SEGMENTS = 100
_THING_CROP_SCALE = 1.5
_PIXELS_IN_A_BATCH = 1 << 22
_CROPS_AT_ONCE = 128


@dataclass(frozen=True)
class PanopticTask(RecognisedTask):
    """An instance file has no masks, and so gives only the figures of boxes and crops."""

    path: str
    source: Source
    classes: ClassVectors
    is_thing: NDArray[np.bool_]
    has_masks: bool
    options: RegionOptions

    own_options = PACKAGE.eval_options
    needed_data = "a COCO panoptic or instance file"

    @classmethod
    def for_data(cls, path: str, config: CommonOptions, team: Team, *, flag: str, is_asked: bool) -> Self | None:
        assert isinstance(config, RegionOptions)
        if not is_asked and read_coco(path, config.csv_encoding) is None:
            return None
        if flag == "--data" and not config.val_image_root:
            config = config.model_copy(update={"val_image_root": config.data_root})
        return cls.open(path, config)

    @classmethod
    def open(cls, path: str, config: RegionOptions) -> Self:
        if (coco := read_coco(path, config.csv_encoding)) is None:
            fault = "is not a COCO panoptic or instance file" if place_of(path).exists() else "does not exist"
            raise InputError(f"{path} {fault}. Give one, with `images`, `annotations` and `categories`.")
        if config.val_segm_root and not coco.is_panoptic:
            raise InputError(f"--val-segm-root has no effect: {path} has no `segments_info`. Remove it.")
        masks = (config.val_segm_root or path[: -len(".json")]) if coco.is_panoptic else None
        most = config.max_damaged_fraction
        source, kept = list_pictures(path, coco, most, config.val_image_root, "--val-image-root", masks)
        add_regions(source, kept, coco, most, needs_labels=True)
        assert coco.classes
        vectors = ClassVectors.open(
            coco.classes, config.template, config.val_class_embeddings, "--val-class-embeddings"
        )
        first = Head(source, config.val_num_samples or len(source))
        return cls(path, first, vectors, np.array(coco.classes.is_thing), coco.is_panoptic, config)

    @property
    def name(self) -> str:
        return place_of(self.path).name

    @property
    def metric_names(self) -> list[str]:
        """Those that this file can give."""
        absent = [kind for kind, flag in _KINDS.items() if flag not in self.is_thing]
        if not self.has_masks:
            absent.append("mask")
        return [name for name in REGION_METRICS if not any(word in name for word in absent)]

    @property
    def main_metric(self) -> str:
        return self.metric_names[0]

    def describe(self) -> str:
        things, stuff = int(self.is_thing.sum()), int((~self.is_thing).sum())
        return f"regions of {self.name}: {len(self.source):,} images, {things:,} thing and {stuff:,} stuff classes"

    def _score(self, encoder: Encoder) -> Scores:
        config, world = self.options, encoder.world
        tower = dense_tower(encoder.model, config.model)
        side = tower.whole_cells(config.det_image_size or encoder.trained_with.get("det_image_size") or DEFAULT_CANVAS)
        reader = _Reader(self, side, side // tower.stride, tuple(encoder.built.preprocess["size"]))
        normalize = Normalize(encoder.built.preprocess).to(world.device)
        ranker = _Ranker(encoder, tower, normalize, self.classes.for_model(encoder))
        batches = encoder.own_batches(len(self.source), most=max(1, _PIXELS_IN_A_BATCH // side**2))

        def rank_own_share() -> tuple[list[list[int]], list[Damage]]:
            rows, damaged = [], []
            with (
                load_in_order(reader.load, batches, config.workers, world.device, timeout=world.timeout) as loaded,
                progress(f"batches of {self.name}", len(batches)) as advance,
            ):
                for part in loaded:
                    damaged += part.damaged
                    rows += ranker(part.batch).tolist() if part.batch else []
                    advance(1)
            return rows, damaged

        shares = world.on_all(rank_own_share)
        report_left_out(self.name, len(self.source), [damage for _, damaged in shares for damage in damaged])
        rows = [row for own, _ in shares for row in own]
        if not rows:
            raise InputError(f"No segment of {self.name} is within --min-box-size and --max-box-size. Widen them.")
        labels, *places = torch.tensor(rows).T
        return region_scores(labels, dict(zip(_WAYS, places, strict=True)), self.is_thing, self.metric_names)


def region_scores(labels: Tensor, places: dict[str, Tensor], is_thing: NDArray[np.bool_], names: list[str]) -> Scores:
    """From each segment's class, and that class's place in its rankings: means within classes, then over them."""
    scores: Scores = dict.fromkeys(names)
    for name in names:
        way, kind, top = name.split("_")
        recalls = shares_by_group(places[way] < int(top.removeprefix("top")), labels)
        if own := [recall for label, recall in recalls.items() if is_thing[label] == _KINDS[kind]]:
            scores[name] = fmean(own)
    return scores


@dataclass(frozen=True)
class _Ranker:
    encoder: Encoder
    tower: DenseTower
    normalize: Normalize
    class_vectors: Tensor

    def __call__(self, batch: Batch) -> Tensor:
        """For each segment its class, and that class's place by each of the three ways."""
        labels = batch["labels"]
        matches = labels[:, None] == torch.arange(len(self.class_vectors), device=labels.device)
        places = []
        for features in self._embed(batch):
            scores = features @ self.class_vectors.T
            # A mask that is too small to select a cell has no embedding, and counts as a miss.
            places.append(place_of_first_match(scores.where(features.any(1, keepdim=True), torch.nan), matches))
        return torch.stack([labels, *places], dim=1)

    def _embed(self, batch: Batch) -> Iterator[Tensor]:
        cells, pictures = self.tower(self.normalize(batch["images"])), batch["pictures"]
        yield pool_boxes(cells, pictures, batch["boxes"])
        yield torch.cat([pool_selections(own, batch["masks"][pictures == n]) for n, own in enumerate(cells)])
        crops = map(self.normalize, batch["crops"].split(_CROPS_AT_ONCE))
        yield torch.cat([self.encoder.encode_images(part) for part in crops])


@dataclass(frozen=True)
class _Reader:
    task: PanopticTask
    side: int
    cells: int  # along a side
    crop_size: tuple[int, int]

    def load(self, numbers: range) -> Loaded:
        samples, damaged = [], []
        for record in self.task.source.read(numbers):
            try:
                samples.append(self._sample(record))
            except DamagedSampleError as error:
                damaged.append(Damage(record.key, record.origin, str(error)))
        samples = [sample for sample in samples if len(sample["boxes"])]
        return Loaded(join_pictures(samples) if samples else {}, damaged)

    def _sample(self, record: Record) -> Batch:
        pixels = decode_image(record.image, self.task.options.max_image_pixels)
        regions, segment_ids = regions_of(record, pixels)[:_MOST_SEGMENTS], segments_of(record, pixels)
        boxes, is_thing = regions["box"].copy(), self.task.is_thing[regions["label"]]
        masks = torch.zeros(len(regions), self.cells, self.cells, dtype=torch.bool)
        for row, segment in enumerate(regions["segment"] if segment_ids is not None else ()):
            mask = segment_ids == segment
            columns, rows = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
            if not len(rows) or not segment:
                raise DamagedSampleError(f"its panoptic PNG has no segment {segment}")
            masks[row] = select_cells(torch.from_numpy(mask), (self.cells, self.cells))
            if not is_thing[row]:
                boxes[row] = columns[0], rows[0], columns[-1], rows[-1]
        kept = has_usable_area(boxes, box_sides(self.task.options))
        seen = enlarged(boxes, np.where(is_thing, _THING_CROP_SCALE, 1)[:, None])
        return {
            "images": canvas_of(pixels, self.side)[None],
            "labels": torch.from_numpy(regions["label"][kept]).long(),
            "boxes": shares_of_canvas(boxes[kept], pixels),
            "masks": masks[torch.from_numpy(kept)],
            "crops": crops_of(pixels, seen[kept], self.crop_size),
        }
