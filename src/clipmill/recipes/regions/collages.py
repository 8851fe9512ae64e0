"""Generated scenes of several things on backdrops of stuff, in COCO's formats, with labels that follow from that."""

import io
import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipmill.contracts import Json
from clipmill.seeds import derive_seed
from clipmill.shards.writer import Sample, write_shards
from clipmill.storage.files import publish_text

# Each is two colours, and the height and width in pixels of the patches that alternate between them.
_STUFF = {
    "water": ((10, 30, 70), (30, 65, 110), (2, 12)),
    "grass": ((15, 50, 15), (50, 90, 35), (6, 2)),
    "soil": ((50, 30, 15), (95, 65, 40), (5, 5)),
    "gravel": ((20, 20, 25), (75, 75, 80), (2, 2)),
}
_SLOTS = 3  # along a side; a thing stays in its own, so none hides another
_BARE_SHARE = 0.15  # of the close-ups
_FIRST_SEGMENT = 70_001  # so that all three bytes of a colour count

# A thing's class, and a square RGBA picture of it with the given side.
DrawThing = Callable[[random.Random, int], tuple[int, Image.Image]]


class _Scene(NamedTuple):
    picture: Image.Image
    segments: NDArray[np.int32]  # each pixel's place in `labels`
    labels: list[int]


@dataclass(frozen=True)
class Collages:
    things: Sequence[str]
    draw_thing: DrawThing
    side: int  # of a scene
    seed: str

    @property
    def names(self) -> list[str]:
        return [*self.things, *_STUFF]

    def write_close_ups(self, folder: Path, count: int, side: int, template: str) -> None:
        """Captioned shards of one thing or one kind of stuff a picture, from which a CLIP can learn the classes."""
        write_shards(folder, self._close_ups(count, side, template), shard_size=5000)

    def write_scenes(self, folder: Path, split: str, count: int, *, with_masks: bool) -> None:
        """As COCO lays a split out: `split/`, and the instance or panoptic file under `annotations/`.

        An instance file has no boxes of stuff, but lists its classes, so that training on it can rule them out.
        """
        masks = folder / "annotations" / f"panoptic_{split}"
        for place in (folder / split, masks if with_masks else masks.parent):
            place.mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for number in range(1, count + 1):
            scene, name = self._scene(random.Random(derive_seed(self.seed, split, number))), f"{number:06}"
            scene.picture.save(folder / split / f"{name}.jpg", quality=95)
            images.append({"id": number, "file_name": f"{name}.jpg", "width": self.side, "height": self.side})
            segments = list(_segments_of(scene))
            if with_masks:
                colours = (scene.segments + _FIRST_SEGMENT).astype("<u4")[..., None].view(np.uint8)
                Image.fromarray(colours[..., :3]).save(masks / f"{name}.png")
                annotations.append({"image_id": number, "file_name": f"{name}.png", "segments_info": segments})
            else:
                own = [segment for segment in segments if segment["category_id"] <= len(self.things)]
                annotations += [each | {"id": len(annotations) + n, "image_id": number} for n, each in enumerate(own)]
        categories = [
            {"id": label + 1, "name": name, "isthing": int(label < len(self.things))}
            for label, name in enumerate(self.names)
        ]
        path = folder / "annotations" / f"{'panoptic' if with_masks else 'instances'}_{split}.json"
        publish_text(path, json.dumps({"images": images, "annotations": annotations, "categories": categories}))

    def write_class_names(self, path: Path) -> None:
        kinds = ("thing" if label < len(self.things) else "stuff" for label in range(len(self.names)))
        publish_text(path, "".join(f"{name},{kind}\n" for name, kind in zip(self.names, kinds, strict=True)))

    def _scene(self, draws: random.Random) -> _Scene:
        side, slot = self.side, self.side // _SLOTS
        above, below = draws.sample(range(len(_STUFF)), 2)
        horizon = round(side * draws.uniform(0.3, 0.7))
        picture, segments = _backdrop(above, side, draws), np.zeros((side, side), np.int32)
        picture.paste(_backdrop(below, side, draws).crop((0, horizon, side, side)), (0, horizon))
        segments[horizon:] = 1
        labels = [len(self.things) + above, len(self.things) + below]
        for place in draws.sample(range(_SLOTS**2), draws.randint(3, 6)):
            size = round(slot * draws.uniform(0.7, 1))
            left, top = (slot * each + draws.randint(0, slot - size) for each in divmod(place, _SLOTS))
            label, thing = self.draw_thing(draws, size)
            picture.paste(thing, (left, top), thing)
            segments[top : top + size, left : left + size][np.asarray(thing)[..., 3] > 127] = len(labels)
            labels.append(label)
        return _Scene(picture, segments, labels)

    def _close_ups(self, count: int, side: int, template: str) -> Iterator[Sample]:
        for number in range(count):
            draws = random.Random(derive_seed(self.seed, "close-up", number))
            stuff = draws.randrange(len(_STUFF))
            picture, label = _backdrop(stuff, side, draws), len(self.things) + stuff
            if draws.random() > _BARE_SHARE:
                size = round(side * draws.uniform(0.6, 1))
                label, thing = self.draw_thing(draws, size)
                picture.paste(thing, (draws.randint(0, side - size), draws.randint(0, side - size)), thing)
            picture.save(encoded := io.BytesIO(), "JPEG", quality=95)
            yield f"{number:06}", {"jpg": encoded.getvalue(), "txt": template.format(c=self.names[label]).encode()}


def _backdrop(stuff: int, side: int, draws: random.Random) -> Image.Image:
    dark, light, (height, width) = list(_STUFF.values())[stuff]
    shape = side // width + 1, side // height + 1
    patches = Image.frombytes("L", shape, draws.randbytes(shape[0] * shape[1]))
    mixture = patches.resize((side, side), Image.Resampling.BILINEAR)
    return Image.composite(Image.new("RGB", (side, side), light), Image.new("RGB", (side, side), dark), mixture)


def _segments_of(scene: _Scene) -> Iterator[Json]:
    for place, label in enumerate(scene.labels):
        rows, columns = (each.tolist() for each in np.nonzero(scene.segments == place))
        if rows:
            box = [min(columns), min(rows), max(columns) + 1 - min(columns), max(rows) + 1 - min(rows)]
            yield {"id": place + _FIRST_SEGMENT, "category_id": label + 1, "bbox": box, "area": len(rows), "iscrowd": 0}
