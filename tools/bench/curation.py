"""Precision and recall of `dedupe` and of the score filter, on real pictures with planted faults.

python -m tools.bench.curation [--folder .bench/curation]

The pictures are the Open Clip Art Library's and Tux Paint's. On Debian or Ubuntu:
apt-get install openclipart-png openclipart-svg tuxpaint-stamps-default
If it is stopped, the same command continues.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import clipmill
from clipmill.errors import DamagedSampleError
from clipmill.images.decode import decode_image
from clipmill.images.encode import encode_image
from clipmill.shards.subsets import read_subset, to_hex
from clipmill.shards.writer import Sample, write_shards
from tools.bench.speed_table import SIGLIP
from tools.open_clip_art import LIBRARY, caption_of, drawings

STAMPS = Path("/usr/share/tuxpaint/stamps")
FROM_EACH, COPIED, SWAPPED = 150, 120, 60
LONGEST_SIDE, MOST_PIXELS = 512, 20_000_000
# Format, quality and scale.
COPIES = {
    "half size": ("png", 100, 0.5),
    "JPEG 75": ("jpg", 75, 1),
    "JPEG 30": ("jpg", 30, 1),
    "half size, WebP 75": ("webp", 75, 0.5),
}


def originals(draws: random.Random) -> Iterator[tuple[bytes, str]]:
    def of_drawing(path: Path) -> str:
        return caption_of(LIBRARY / "svg" / path.relative_to(LIBRARY / "png").with_suffix(".svg"))

    def of_stamp(path: Path) -> str:
        return path.with_suffix(".txt").read_text(errors="replace").partition("\n")[0].strip()

    stamps = sorted(path for path in STAMPS.rglob("*.png") if path.with_suffix(".txt").is_file())
    seen: set[bytes] = set()
    for paths, describe in ((drawings(LIBRARY, "png"), of_drawing), (stamps, of_stamp)):
        end = len(seen) + FROM_EACH
        for path in draws.sample(paths, len(paths)):
            try:
                picture = encode_image(decode_image(path.read_bytes(), MOST_PIXELS), "png", 100, LONGEST_SIDE)
            except DamagedSampleError:
                continue
            if (caption := describe(path)) and picture not in seen:
                seen.add(picture)
                yield picture, caption
            if len(seen) == end:
                break


def planted_pool() -> list[Sample]:
    """A key is the original's number, and then `original`, `swapped` or the kind of copy."""
    draws = random.Random(0)
    pairs = list(originals(draws))
    swapped = set(draws.sample(range(len(pairs)), SWAPPED))
    samples: list[Sample] = []
    for number, (picture, caption) in enumerate(pairs):
        if number in swapped:
            caption = draws.choice([other for _, other in pairs if other != caption])
        kind = "swapped" if number in swapped else "original"
        samples.append((f"{number}-{kind}", {"png": picture, "txt": caption.encode()}))
    for place, number in enumerate(draws.sample(range(len(pairs)), COPIED)):
        extension, quality, scale = list(COPIES.values())[place % len(COPIES)]
        pixels = decode_image(pairs[number][0], MOST_PIXELS)
        copy = encode_image(pixels, extension, quality, round(scale * max(pixels.shape[:2])))
        samples.append((f"{number}-{place % len(COPIES)}", {extension: copy, "txt": pairs[number][1].encode()}))
    return draws.sample(samples, len(samples))


def is_kept(table: pd.DataFrame, subset: Path) -> pd.Series:
    return table.uid.isin([uid for chunk in read_subset(str(subset)) for uid in to_hex(chunk)])


def measure_dedupe(folder: Path, table: pd.DataFrame) -> None:
    """A drop is right if the sample's planted twin is kept. A pair is found if at most one of the two is kept."""
    copies = table[table.kind.str.isdigit()]
    for threshold in (0.8, 0.85, 0.9, 0.93, 0.95, 0.98):
        clipmill.dedupe(folder / "store", folder / "keep.npy", threshold=threshold)
        kept = is_kept(table, folder / "keep.npy")
        left = kept.groupby(table.picture).sum()
        found = copies.picture.map(left) <= 1
        precision = (table.picture[~kept].map(left) == 1).mean()
        by_kind = dict(zip(COPIES, found.groupby(copies.kind).mean().round(2), strict=True))
        print(
            f"dedupe {threshold}: drops {(~kept).sum()}, precision {precision:.1%}, recall {found.mean():.1%}", end=" "
        )
        print(json.dumps(by_kind), flush=True)


def measure_filter(folder: Path, table: pd.DataFrame) -> None:
    """Among the originals. A drop is right if the caption was swapped."""
    table = table[~table.kind.str.isdigit()]
    is_swapped = table.kind == "swapped"
    for threshold in (-0.02, 0, 0.02, 0.04, 0.06):
        clipmill.filter("clip_score", folder / "keep.npy", metadata_dir=folder / "store", threshold=threshold)
        dropped = ~is_kept(table, folder / "keep.npy")
        precision, recall = np.mean(is_swapped[dropped]), np.mean(dropped[is_swapped])
        print(f"clip_score {threshold}: drops {dropped.sum()}, precision {precision:.1%}, recall {recall:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(".bench/curation"))
    parser.add_argument("--model", default=SIGLIP)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    if not (folder / "store").exists():
        write_shards(folder / "pool", planted_pool(), 1000)
    clipmill.embed(arguments.model, folder / "pool", folder / "store", workers=0, batch_size=16)
    table = pd.read_parquet(folder / "store", columns=["uid", "key"])
    table[["picture", "kind"]] = table.key.str.split("-", expand=True)
    measure_dedupe(folder, table)
    measure_filter(folder, table)


if __name__ == "__main__":
    main()
