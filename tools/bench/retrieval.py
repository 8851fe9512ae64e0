"""The memory that retrieval and validation loss add: python -m tools.bench.retrieval [--pairs N] [--width D]

It evaluates real shards through the whole task. The model is a stand-in with one layer a tower, so that what is
measured is the evaluation's own memory. Linux only.
"""

import argparse
import io
import json
import re
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from clipmill.config.train_config import TrainConfig
from clipmill.distributed import World
from clipmill.evaluation.encoder import Encoder
from clipmill.evaluation.retrieval import RetrievalTask
from clipmill.shards.writer import write_shards
from clipmill.towers.tower import ClipModel

SIDE = 4


class TwoLayers(torch.nn.Module):
    def __init__(self, width: int, siglip: bool) -> None:
        super().__init__()
        self.embed_dim = width
        self.image, self.text = torch.nn.Linear(3 * SIDE * SIDE, width), torch.nn.Linear(4, width)
        self.logit_scale, self.logit_bias = torch.tensor(2.3), torch.tensor(-10.0) if siglip else None

    def encode_image(self, images: torch.Tensor, normalize: bool) -> torch.Tensor:
        return F.normalize(self.image(images.flatten(1) / 128 - 1), dim=-1)

    def encode_text(self, tokens: torch.Tensor, normalize: bool) -> torch.Tensor:
        return F.normalize(self.text(tokens / 128 - 1), dim=-1)


def samples(count: int) -> Iterator[tuple[str, dict[str, bytes]]]:
    draws = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(draws.integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
        yield str(number), {"png": file.getvalue(), "txt": b"caption %d" % number}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(pairs: int, width: int, siglip: bool = False) -> dict[str, Any]:
    config, world = TrainConfig(workers=0), World(torch.device("cpu"))
    built: Any = SimpleNamespace(
        transform=lambda image: torch.from_numpy(np.array(image)),
        tokenizer=lambda texts: torch.tensor([list(zlib.crc32(text.encode()).to_bytes(4)) for text in texts]),
    )
    encoder = Encoder(cast(ClipModel, TwoLayers(width, siglip)), built, world, 256, config, {})
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), samples(pairs), 10_000)
        before, start = megabytes("VmRSS"), time.monotonic()
        scores = RetrievalTask.open(folder, config, world).score(encoder)
    added, seconds = megabytes("VmHWM") - before, time.monotonic() - start
    return {"pairs": pairs, "width": width, "added_mb": round(added), "seconds": round(seconds, 1), **scores}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=768, help="of the embeddings")
    parser.add_argument("--siglip", action="store_true")
    print(json.dumps(measure(**vars(parser.parse_args()))))
