"""`clipmill embed` beside a plain loop with a DataLoader, on the same shards. Loading the model is not timed.

python -m tools.bench.embed [--precision fp32] [--rounds 3]
"""

import argparse
import io
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import open_clip
import pyarrow.parquet
import torch
import transformers
import webdataset
from PIL import Image
from torch import Tensor

import clipmill
from clipmill.data.sweep import sweep
from clipmill.shards.writer import write_shards
from tools.bench.crops import ensure_shards
from tools.bench.speed_table import SIGLIP

Pairs = list[tuple[Image.Image, str]]
Inputs = dict[str, Tensor]
Peer = tuple[Callable[[Pairs], Inputs], Callable[[Inputs], tuple[Tensor, Tensor]]]


def open_clip_peer(weights: Path, device: str) -> Peer:
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32", device=device)
    tokenizer = open_clip.get_tokenizer("ViT-B-32")
    torch.save(model.eval().state_dict(), weights)  # random weights cost the same as trained ones

    def collate(pairs: Pairs) -> Inputs:
        images, texts = zip(*pairs, strict=True)
        return {"images": torch.stack(list(map(transform, images))), "tokens": tokenizer(list(texts))}

    return collate, lambda batch: (model.encode_image(batch["images"], True), model.encode_text(batch["tokens"], True))


def transformers_peer(device: str) -> Peer:
    name = SIGLIP.removeprefix("hf:")
    model, processor = transformers.AutoModel.from_pretrained(name), transformers.AutoProcessor.from_pretrained(name)
    model.to(device).eval()

    def collate(pairs: Pairs) -> Inputs:
        images, texts = map(list, zip(*pairs, strict=True))
        return dict(processor(text=texts, images=images, padding="max_length", truncation=True, return_tensors="pt"))

    def encode(batch: Inputs) -> tuple[Tensor, Tensor]:
        outputs = model(**batch)
        return outputs.image_embeds, outputs.text_embeds

    return collate, encode


def plain_loop(peer: Peer, folder: Path, arguments: argparse.Namespace) -> tuple[float, np.ndarray]:
    """The seconds, and each pair's two embeddings."""
    (collate, encode), start, parts = peer, time.perf_counter(), []
    data = webdataset.WebDataset(str(folder / "shards" / "00000.tar"), shardshuffle=False, empty_check=False)
    data = data.to_tuple("jpg", "txt").map_tuple(lambda jpeg: Image.open(io.BytesIO(jpeg)).convert("RGB"), bytes.decode)
    loader = torch.utils.data.DataLoader(data, arguments.batch_size, num_workers=1, collate_fn=collate)
    with torch.inference_mode(), torch.autocast(arguments.device, torch.bfloat16, arguments.precision != "fp32"):
        for batch in loader:
            features = encode({name: tensor.to(arguments.device) for name, tensor in batch.items()})
            parts.append(torch.cat(features, dim=1).float().cpu().numpy())
    np.save(folder / "peer.npy", embeddings := np.concatenate(parts))
    return time.perf_counter() - start, embeddings


def own_loop(model: str, folder: Path, arguments: argparse.Namespace, **options: Any) -> tuple[float, np.ndarray]:
    seconds = []

    def timed_sweep(*given: Any) -> clipmill.StoreResult:
        start = time.perf_counter()
        result = sweep(*given)
        seconds.append(time.perf_counter() - start)
        return result

    options |= {name: getattr(arguments, name) for name in ("batch_size", "device", "precision")}
    with mock.patch("clipmill.run.embed.sweep", timed_sweep):
        clipmill.embed(model, folder / "shards", folder / "store", overwrite=True, workers=1, **options)
    table = pyarrow.parquet.read_table(folder / "store")
    return seconds[0], np.hstack([table[f"{side}_embedding"].to_pylist() for side in ("image", "text")])


def compare(model: str, samples: int, arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = webdataset.WebDataset(ensure_shards(Path(".bench/shards").absolute()), shardshuffle=False)
        chosen = ((each["__key__"], {"jpg": each["jpg"], "txt": each["txt"]}) for each in source)
        write_shards(folder / "shards", itertools.islice(chosen, samples), samples)
        weights = folder / "weights.pt"
        peer = transformers_peer(arguments.device) if model == SIGLIP else open_clip_peer(weights, arguments.device)
        options = {} if model == SIGLIP else {"pretrained": str(weights)}
        rounds = [
            (plain_loop(peer, folder, arguments), own_loop(model, folder, arguments, **options))
            for _ in range(arguments.rounds)
        ]
    theirs, ours = (statistics.median(samples / side[0] for side in sides) for sides in zip(*rounds, strict=True))
    gains = [peers[0] / own[0] for peers, own in rounds]
    difference = np.abs(rounds[0][0][1] - rounds[0][1][1]).max()
    print(f"{model}: the peer {theirs:.1f} samples/s, clipmill {ours:.1f}: {statistics.median(gains):.2f}x", end=" ")
    print(f"({' '.join(f'{gain:.2f}' for gain in gains)}); embeddings differ by at most {difference:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=("amp_bf16", "fp32"), default="amp_bf16")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--samples", type=int, default=256, help="for ViT-B-32; SigLIP gets a quarter")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compare("ViT-B-32", arguments.samples, arguments)
    compare(SIGLIP, arguments.samples // 4, arguments)


if __name__ == "__main__":
    main()
