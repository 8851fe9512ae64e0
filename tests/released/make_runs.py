"""Wrote tests/stored/release-0.1.0. To store another release's runs, give a new folder: never rewrite that one.

PYTHONPATH=RELEASE/src:RELEASE python tests/released/make_runs.py FOLDER

clipmill stores absolute paths. So the commands spell the working directory as /proc/self/cwd, which is right wherever
the folder is copied to, and keeps the runs' default names the same.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import observing

from tests.support import published, regions, samples

HERE = "/proc/self/cwd/"
STORED_STEP, LAST_STEP = 2, 5
COMMON = f"--max-steps {LAST_STEP} --global-batch-size 4 --lr 0.01 --warmup 1 --precision fp32 --device cpu --workers 0"
COMMON += " --log-every-n-steps 1 --report-to none --output-dir @runs"
PAIRS = "--model local-dir:@student --train-data @shards"
SCENES = "--model local-dir:@student --train-data @coco/annotations/instances_train.json --det-image-size 16"
CAPTION = "--recipe caption --model local-dir:@student --train-data @shards --max-length 4"
RUNS = {
    "clip": f"{PAIRS} --ema-decay 0.8 --accum-freq 2 --aug-cfg scale=(0.4,1) gray_scale_prob=0.5 --aug-ramp-start 0.1",
    "siglip": "--model local-dir:@random --train-data @shards::@classes --train-data-upsampling-factors 1::2 "
    "--caption-template {c} --siglip --opt muon --grad-clip-norm 1 --force-patch-dropout 0.25",
    "lora": f"{PAIRS} --lora-rank 2 --lock-text --ema-decay 0.8",
    "locked": f"{PAIRS} --lock-image --text-layer-decay 0.5 --lr-scheduler const-cooldown --cooldown-steps 2",
    "fsdp": f"{PAIRS} --fsdp --accum-freq 2 --ema-decay 0.8 --opt muon --lock-text",
    "coca": "--model local-dir:@coca --train-data @shards --coca-caption-loss-weight 1.5 --caption-z-loss-weight 0.01",
    "distillation": f"{PAIRS} --distill-model local-dir:@teacher",
    "dual-encoder": "--vision-model @vision --text-model @text --projection-dim 8 --train-data @shards",
    "supcon": "--recipe supcon --model local-dir:@student --train-data @classes --temperature 0.2",
    "clipself": f"--recipe clipself {SCENES} --max-boxes 3 --max-split 3 --crop-scale 1.2",
    "regionclip": f"--recipe regionclip {SCENES} --max-boxes 1 --federated-classes 5 --class-template {{c}}",
    "densevlm": f"--recipe densevlm {SCENES} --max-boxes 4 --distill-model local-dir:@teacher "
    "--class-names @coco/classes.txt --class-template {c} --confidence-threshold 0.1",
    "caption-transformer": f"{CAPTION} --decoder-args dropout=0.1 --label-smoothing 0.2 --encoder-lr 0.003",
    "caption-lstm": f"{CAPTION} --decoder lstm --lock-image",
    "program-gru": f"{CAPTION} --decoder @parts.py:GruDecoder --decoder-args hidden=8",
    "program-lstm": f"{CAPTION} --decoder @lstm.py:AttentionLSTM --decoder-args width=6",
    "program-without-decay": f"{PAIRS} --recipe @mine.py:without_decay --recipe-like caption --wd 5 --max-length 4",
    "program-whole-recipe": f"{PAIRS} --recipe @whole.py:pulling --recipe-args pull=0.5 --accum-freq 2 "
    "--aug-ramp-start 0.1 --max-damaged-fraction 0.9",
    "program-changed-options": "--recipe @whole.py:WARMER --recipe-like supcon --model local-dir:@student "
    "--train-data @classes",
    "program-parts": "--recipe caption --train-data python:@whole.py:Greys --train-data-args count=10 --max-length 4 "
    "--tokenizer @whole.py:Letters --encoder @whole.py:patches --encoder-args channels=6 --force-image-size 8 "
    "--decoder-args width=8 layers=1 heads=2",
}


def make_inputs():
    vision = {"image_size": 8, "patch_size": 4, "width": 8, "layers": 1, "head_width": 4, "mlp_ratio": 1}
    text = {"context_length": 12, "vocab_size": 16, "width": 8, "heads": 2, "layers": 1, "mlp_ratio": 1}
    own = text | {"hf_tokenizer_name": "words"}
    for name in ("student", "teacher", "random", "coca"):
        samples.word_tokenizer(Path(name))
    regions.weighted_model(Path("student"), vision, 0, text=own, embed_dim=8)
    regions.weighted_model(Path("teacher"), vision | {"image_size": 12}, 1, text=own, embed_dim=6)
    samples.tiny_model(Path("random"), vision, own, embed_dim=8)
    vision |= {"attentional_pool": True, "attn_pooler_queries": 3, "attn_pooler_heads": 2, "output_tokens": True}
    own |= {"embed_cls": True, "output_tokens": True}
    samples.tiny_model(Path("coca"), vision, own, embed_dim=8, multimodal_cfg=text, custom_text=True)
    for tower in (published.TOWER, published.VISION):
        tower.update(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    published.tiny_encoders(Path(), dropout=0.1)
    regions.THINGS[:] = ["dog", "boat", "hats", "red", "green", "two"]  # which the tokenizer tells apart
    regions.coco_scenes(Path("coco"), train=7, val=0)
    for number in range(9):
        (folder := Path("classes", regions.THINGS[number % 3])).mkdir(parents=True, exist_ok=True)
        samples.picture(number, (12, 12)).save(folder / f"{number}.png")
    samples.pair_shards(Path("loose"), 14)
    observing.output_of("pack", HERE + "loose", "-o", HERE + "shards", "--shard-size", 8, "-j", 0)
    shutil.rmtree("loose")


def train(words):
    if "--fsdp" not in words:
        return Path(observing.output_of(*words).strip())
    ranks = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "-m", "clipmill"]
    return Path(subprocess.check_output([*ranks, *words], text=True).strip())


def make_run(line):
    words = ["train", *f"{COMMON} {line}".replace("@", HERE).split()]
    imports = [word.removeprefix("python:") for word in words if ".py:" in word]
    whole = train(words)
    facts = {"words": words, "imports": imports, "folder": f"runs/{whole.name}", "metrics": observing.metrics_of(whole)}
    facts["files"] = {file.name: json.loads(file.read_text()) for file in whole.glob("seen*.json")}
    facts["last features"] = observing.features_of(whole, ema="--ema-decay" in words, allow_import=imports)
    shutil.rmtree(whole)
    half = train([*words, "--stop-after-step", str(STORED_STEP)])
    (half / "report.html").unlink()  # large, and drawn anew by every launch
    (half / ".lock").unlink()  # it names the host
    facts["samples"] = observing.samples_of(half, LAST_STEP, imports)
    facts["features"] = observing.features_of(half, allow_import=imports)
    return facts | ({"averaged features": observing.features_of(half, ema=True)} if "--ema-decay" in words else {})


programs = Path(__file__).resolve().parent / "programs"
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
sys.dont_write_bytecode = True
Path(sys.argv[1]).mkdir()
os.chdir(sys.argv[1])
copies = [shutil.copy(program, ".") for program in programs.glob("*.py")]
make_inputs()
runs = (f"{json.dumps(name)}: {json.dumps(make_run(line))}" for name, line in RUNS.items())
Path("expected.json").write_text("{\n" + ",\n".join(runs) + "\n}\n")
for copy in copies:
    os.remove(copy)
