"""Running a model over images and texts, shared out over the ranks, so that each is encoded once."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from clipmill.contracts import Batch, Damage
from clipmill.data.workers import Loaded, load_in_order
from clipmill.distributed import World, split_evenly
from clipmill.engine.precision import autocast
from clipmill.errors import DamagedSampleError, InputError, listing
from clipmill.images.decode import decode_image
from clipmill.interruption import raise_if_interrupted
from clipmill.liveness import note_progress
from clipmill.models.built_model import BuiltModel
from clipmill.models.naflex import takes_patches
from clipmill.options.base import RawOptions
from clipmill.options.data import LoaderOptions
from clipmill.sources.records import Record, Source
from clipmill.terminal import log, progress
from clipmill.towers.adapters import stack_images
from clipmill.towers.dual_encoder import Towers
from clipmill.towers.tower import ClipModel, Collate, evaluation_mode

# Far beyond any context length; BPE takes quadratic time on a long word.
MAX_CHARACTERS = 10_000
Note = Any  # what a task keeps of a record, as JSON values


@dataclass(frozen=True)
class Encoder:
    """Uses the library's own evaluation transform. All ranks call alike, and get the same."""

    model: ClipModel
    built: BuiltModel
    world: World
    batch_size: int
    options: LoaderOptions
    trained_with: RawOptions  # the options of the model's run; empty for a published model
    fast_towers: bool = False
    dtype: torch.dtype = torch.float32  # of the towers' products. Features and scores are always float32

    @cached_property
    def _towers(self) -> Towers | None:
        if not self.fast_towers and not takes_patches(self.built.architecture):
            return None
        return Towers(self.model, self.built.preprocess, self.built.tokenizer, fast=self.fast_towers)

    @property
    def _patch_towers(self) -> Towers | None:
        """A NaFlex model's image tower collates its own batches."""
        return self._towers if takes_patches(self.built.architecture) else None

    def encode_images(self, images: Tensor) -> Tensor:
        """From the transform's output to unit vectors."""
        towers = self._towers  # before autocast, since it checks itself in float32
        with autocast(self.world.device, self.dtype):
            if towers is None:
                return self.model.encode_image(images, normalize=True).float()
            return towers.encode_images(images.permute(0, 2, 3, 1))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for buffer in self.model.buffers():  # every rank scores the model that the main one saves
            self.world.copy_from_main(buffer)
        with evaluation_mode(self.model), torch.no_grad():
            yield

    def texts(self, texts: Sequence[str]) -> Tensor:
        features = self._zeros(len(texts))

        def encode(rows: range) -> None:
            features[rows.start : rows.stop] = self._encode_text(texts[rows.start : rows.stop])

        self._for_own_batches(len(texts), encode)
        return self.world.sum(features)

    def classifier(self, names: Sequence[str], templates: Sequence[str]) -> Callable[[Tensor], Tensor]:
        """From image features to a score for each class. Classes of one name tie exactly."""
        distinct, columns = without_repeats(names, self.world.device)
        vectors = self.class_vectors(distinct, templates)
        return lambda features: (features @ vectors.T)[:, columns]

    def class_vectors(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """For each class, the direction of the mean of its prompts' unit vectors."""
        sums, each = self._zeros(len(names)), len(templates)

        def add(rows: range) -> None:
            prompts = [templates[row % each].replace("{c}", names[row // each]) for row in rows]
            classes = torch.arange(rows.start, rows.stop, device=sums.device) // each
            sums.index_add_(0, classes, self._encode_text(prompts))

        self._for_own_batches(len(names) * each, add)
        return F.normalize(self.world.sum(sums), dim=-1)

    def images(
        self,
        name: str,
        source: Source,
        note: Callable[[Record], Note],
        reduce: Callable[[Tensor, list[Note]], Tensor] = lambda features, notes: features,
        count: int | None = None,
    ) -> tuple[Tensor, list[Note]]:
        """A row and a note for each of the first `count` images that can be read, in order.

        `note` takes from a record what the task needs. `reduce` makes rows of a batch's features.
        """

        def rows_of(batch: Batch, shown: Tensor, notes: list[Note]) -> Tensor:
            return reduce(self._encode_batch(batch)[shown], notes)

        return self.rows_of_images(name, source, note, rows_of, reduce(self._zeros(0), []), count)

    def rows_of_images(
        self,
        name: str,
        source: Source,
        note: Callable[[Record], Note],
        rows_of: Callable[[Batch, Tensor, list[Note]], Tensor],
        no_rows: Tensor,
        count: int | None = None,
    ) -> tuple[Tensor, list[Note]]:
        """Likewise. `rows_of` gets a batch's distinct pictures, which of them each record shows, and the notes."""
        world, count = self.world, count or len(source)
        towers, built = self._patch_towers, self.built
        transform, collate = (built.pixels, towers.image.collate) if towers else (built.transform, stack_images)
        reader = _Reader(source, transform, collate, note, self.options.max_image_pixels)
        batches = self.own_batches(count)
        rows = no_rows.new_empty(sum(map(len, batches)), *no_rows.shape[1:])

        def encode_own_share() -> tuple[list[Note], list[Damage]]:
            notes: list[Note] = []
            damaged: list[Damage] = []
            with (
                load_in_order(
                    reader.load, batches, self.options.workers, world.device, timeout=world.timeout
                ) as loaded,
                progress(f"batches of {name}", len(batches)) as advance,
            ):
                for part in loaded:
                    damaged += part.damaged
                    if part.batch:
                        new = json.loads(part.batch["notes"].cpu().numpy().tobytes())
                        rows[len(notes) : len(notes) + len(new)] = rows_of(part.batch, part.batch["shown"], new)
                        notes += new
                    advance(1)
            return notes, damaged

        shares = world.on_all(encode_own_share)
        counts = [len(notes) for notes, _ in shares]
        report_left_out(name, count, [damage for _, damaged in shares for damage in damaged])
        return world.gather_rows(rows[: counts[world.rank]], counts), [each for notes, _ in shares for each in notes]

    def _for_own_batches(self, count: int, work: Callable[[range], None]) -> None:
        def work_through() -> None:
            for rows in self.own_batches(count):
                raise_if_interrupted()
                work(rows)
                note_progress()

        self.world.on_all(work_through)

    def _encode_batch(self, batch: Batch) -> Tensor:
        if not (towers := self._patch_towers):
            return self.encode_images(batch["images"])
        with autocast(self.world.device, self.dtype):
            return towers.features_of("image", batch)

    def _encode_text(self, texts: Sequence[str]) -> Tensor:
        tokens = self.built.tokenizer([text[:MAX_CHARACTERS] for text in texts])
        towers, device = self._towers, self.world.device
        with autocast(device, self.dtype):
            if towers is None:
                return self.model.encode_text(tokens.to(device), normalize=True).float()
            return towers.encode_text({name: part.to(device) for name, part in towers.text.collate(tokens).items()})

    def _zeros(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.model.embed_dim, device=self.world.device)

    def own_batches(self, count: int, most: int | None = None) -> list[range]:
        own = split_evenly(range(count), self.world.size)[self.world.rank]
        size = min(self.batch_size, most or self.batch_size)
        return [own[start : start + size] for start in range(0, len(own), size)]


def report_left_out(name: str, count: int, damaged: Sequence[Damage]) -> None:
    left_out = [damage.describe() for damage in damaged]
    if len(left_out) == count:
        raise InputError(f"No image of {name} could be read:{listing(left_out, 3)}")
    if left_out:
        log.warning(f"{len(left_out):,} of {count:,} images are left out:{listing(left_out)}")


def without_repeats(items: Sequence[str], device: torch.device) -> tuple[list[str], Tensor]:
    """The distinct items in order of appearance, and the place of each item among them."""
    places: dict[str, int] = {}
    numbers = [places.setdefault(item, len(places)) for item in items]
    return list(places), torch.tensor(numbers, device=device)


@dataclass(frozen=True)
class _Reader:
    source: Source
    transform: Callable[[Image.Image], Tensor]
    collate: Collate
    note: Callable[[Record], Note]
    max_pixels: int

    def load(self, numbers: range) -> Loaded:
        images: list[Tensor] = []
        places: dict[bytes, int] = {}  # a table may repeat a picture for each of its captions
        shown, notes, damaged = [], [], []
        for record in self.source.read(numbers):
            try:
                note = self.note(record)
                if record.image not in places:
                    images.append(self.transform(Image.fromarray(decode_image(record.image, self.max_pixels))))
                    places[record.image] = len(places)
                shown.append(places[record.image])
                notes.append(note)
            except DamagedSampleError as error:
                damaged.append(Damage(record.key, record.origin, str(error)))
        if not images:
            return Loaded({}, damaged)
        packed = torch.frombuffer(bytearray(json.dumps(notes).encode()), dtype=torch.uint8)
        return Loaded({**self.collate(images), "shown": torch.tensor(shown), "notes": packed}, damaged)
