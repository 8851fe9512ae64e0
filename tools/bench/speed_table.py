"""The jobs of the speed table: each model family, end to end, against the best that a user of its library could do."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import open_clip
from huggingface_hub import hf_hub_download

from tools.bench.end_to_end import Job

SIGLIP = "hf:google/siglip-base-patch16-224"
_SIGMOID, _CHECKPOINTS = ("--siglip",), ("--grad-checkpointing",)
_LAST_TWO_BLOCKS, _FIRST_EPOCH = ("--unfreeze-blocks=2", "--lock-text"), ("--no-cache-features",)
_SIGLIP_FOR_OPEN_CLIP = "timm/ViT-B-16-SigLIP"
_NAFLEX, _NAFLEX_TOKENIZER = "ViT-B-16-SigLIP2-naflex", "google/siglip2-base-patch16-224"
# One length for each row, or the two sides would draw different ones in the few steps that are timed.
_PATCHES = (*_SIGMOID, "--use-naflex", "--naflex-batch-divisor=1", "--naflex-seq-lens")
_EXPORTED_CLIP = "hf:CLIP ViT-B/32"


class Row(NamedTuple):
    model: str
    batch_share: float  # of the usual batch, for one micro-batch
    micro_batches: int = 1
    flags: tuple[str, ...] = ()
    peer_flags: tuple[str, ...] = ()
    own_flags: tuple[str, ...] = ()
    peer: str = "open_clip"


ROWS = {
    "vit-b-32": Row("ViT-B-32", 1),
    "vit-b-32-datacomp": Row("ViT-B-32", 1 / 8, 8, _SIGMOID, _CHECKPOINTS),
    "siglip": Row(_SIGLIP_FOR_OPEN_CLIP, 1 / 16, 8, _SIGMOID),
    "siglip-checkpointing": Row(_SIGLIP_FOR_OPEN_CLIP, 1 / 16, 8, _SIGMOID, _CHECKPOINTS),
    "naflex": Row(_NAFLEX, 1 / 16, 1, (*_PATCHES, "576")),
    "naflex-accumulation": Row(_NAFLEX, 1 / 32, 8, (*_PATCHES, "256")),
    "vit-l-14": Row("ViT-L-14", 1 / 32, 8, _SIGMOID),
    "perception-encoder": Row("PE-Core-B-16", 1 / 16, 8, _SIGMOID),
    "eva02": Row("EVA02-B-16", 1 / 16, 8, _SIGMOID),
    "hf-clip": Row(_EXPORTED_CLIP, 1, peer="transformers"),
    "hf-siglip-unfreeze": Row(SIGLIP, 1 / 16, 8, _LAST_TWO_BLOCKS, own_flags=_FIRST_EPOCH, peer="transformers"),
    "hf-siglip-lora": Row(SIGLIP, 1 / 4, own_flags=("--lora-rank=16",), peer="clipmill"),
    "resnet": Row("RN50", 1 / 4),
    "convnext": Row("convnext_base", 1 / 8),
    "mobileclip": Row("MobileCLIP-S1", 1 / 8),
    "swin": Row("swin_base_patch4_window7_224", 1 / 8),
    "coca": Row("coca_ViT-B-32", 1 / 4),
    "roberta": Row("roberta-ViT-B-32", 1 / 2),
}


def job_of(row: Row, usual: Job, folder: Path) -> Job:
    job = replace(
        usual,
        model=_model_of(row, folder),
        batch_size=max(1, round(row.batch_share * usual.batch_size)),
        micro_batches=row.micro_batches,
        peer=row.peer,
        own_flags=(*usual.own_flags, *row.flags, *row.own_flags),
        peer_flags=(*usual.peer_flags, *row.flags, *row.peer_flags),
    )
    return replace(job, timed_lines=1) if job.device == "cpu" else job  # where a step takes many seconds


def _model_of(row: Row, folder: Path) -> str:
    if row.model == _SIGLIP_FOR_OPEN_CLIP:  # its configuration and tokenizer, without the weights
        for name in ("open_clip_config.json", "tokenizer.json", "tokenizer_config.json"):
            hf_hub_download(row.model, name, local_dir=folder / "vit-b-16-siglip")
        return f"local-dir:{folder / 'vit-b-16-siglip'}"
    if row.model == _NAFLEX:
        return _naflex_siglip2(folder / "vit-b-16-siglip2-naflex")
    return _exported_clip(folder / "clip-vit-b-32") if row.model == _EXPORTED_CLIP else row.model


def _naflex_siglip2(folder: Path) -> str:
    """open_clip's configuration, with the tokenizer of the same vocabulary and no weights."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(_NAFLEX_TOKENIZER, name, local_dir=folder)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": open_clip.get_model_config(_NAFLEX)}))
    return f"local-dir:{folder}"


def _exported_clip(folder: Path) -> str:
    """With random weights, which cost the same as trained ones."""
    if not (folder / "config.json").exists():
        export = ["export", "ViT-B-32", "--force-quick-gelu", "--format=transformers", "--overwrite", f"-o{folder}"]
        subprocess.run([sys.executable, "-m", "clipmill", *export], check=True, capture_output=True)
    return f"hf:{folder}"
