"""Wrote surface.json. To store another release's surface, give a new file: never rewrite that one.

PYTHONPATH=RELEASE/src python tests/released/make_surface.py RELEASE FILE
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import observing
from observing import call, plain

import clipmill
from clipmill.extending import RECIPES

# Every recipe accepts these, but one reads them.
MEANT_FOR = {"supcon": ("section", "val_section", "section_field", "folder_field", "items_field")}
VALUES = {"aug_cfg": ["scale=(0.5,1)"], "scale": ["small"], "recipe_like": list(RECIPES), "report_to": ["wandb"]}
VALUES |= {"recipe": [*RECIPES, "region_clip", "mine.py:recipe"], "decoder": ["lstm", "parts.py:Decoder"]}
VALUES["train_data"] = ["/data"]
JOBS = [
    "",
    "--model ViT-B-32",
    "--model ViT-B-32 --lr 1e-3 --batch-size 32 --accum-freq 2 --workers 1 --ema-decay 0.9",
    "--model ViT-B-32 --siglip --global-batch-size 64 --fast --aug-cfg scale=(0.4,1) --aug-ramp-start 1",
    "--model ViT-B-32 --pretrained openai --lora-rank 4 --lock-text --warmup 5",
    "--model ViT-B-32 --resume weights.pt --delete-previous-checkpoint --report-to-wandb",
    "--model ViT-B-32 --distill-model ViT-L-14 --distill-pretrained openai",
    "--model coca_ViT-B-32 --coca-caption-loss-weight 1 --no-text-attention-mask --caption-loss-chunk-size 64",
    "--model hf:google/siglip-base-patch16-224 --unfreeze-blocks 2",
    "--vision-model facebook/dinov2-small --text-model bert-base-uncased --projection-dim 64",
    "--model ViT-B-32 --local-loss --gather-with-grad --dataset-type csv --max_seq_length 32 --section other",
    "--scale medium --model convnext_base --max-steps 10",
    *(f"--recipe {recipe} --model ViT-B-16{start}" for recipe in RECIPES for start in ("", " --pretrained openai")),
    *(f"--recipe {recipe} --model ViT-B-16 --pretrained openai --lora-rank 2" for recipe in RECIPES),
    *(f"--recipe mine.py:own --recipe-like {recipe} --recipe-args factor=2" for recipe in RECIPES),
    "--recipe supcon --groups-per-batch 4 --items-per-group 3 --temperature 0.1 --group-key id --val-section test",
    "--recipe clipself --regions proposals --min-box-size 4 --det-image-size 256 --alpha 0.7",
    "--recipe clipself --max-split 4 --crop-scale 2 --val-data val.json --val-segm-root masks",
    "--method-type region_clip --federated-classes 10 --template {c} --class-embeddings classes.npy",
    "--recipe densevlm --distill-model ViT-L-14 --class-names classes.txt --confidence-threshold 0.5",
    "--recipe caption --decoder lstm --decoder-args width=8 --decoder-lr 0.01 --beam-size 3 --lock-image",
    "--recipe caption --encoder parts.py:encoder --encoder-args width=8 --tokenizer words --label-smoothing 0",
    "--recipe caption --vision-model timm/resnet18 --lr 0.01 --word-vectors glove.txt",
    "--logs runs --exp-name mine --max-eval-samples 9 --visual-layer-decay 0.5 --train-image-root pictures",
    "--data-dir a::b --data-weights 1::2",
    "--dataset-resampled --use-cached-shards --save-most-recent --fused-caption-loss --persistent-workers "
    "--no-persistent-workers --torchcompile-dynamic --no-torchcompile-dynamic --loss-dist-impl gather "
    "--siglip-chunk-size 8 --torchcompile-strategy model --log-metric-every-n-steps 5 --train-loss-ema-samples 9 "
    "--caption-loss-compute-dtype float32 --dist-url env:// --fsdp-checkpoint full --remote-sync-protocol s3",
    *(f"--scale {scale}" for scale in clipmill.available_scales()),
]
EXITS = [
    *("", "--help", "--version", "no-such-command", "train", "train --no-such-flag", "train --lr fast"),
    *("train --config missing.yaml", "train --train-data missing --dry-run", "train --print-config"),
    *("train --train-data data --temperature 0.1", "train --train-data data --recipe supcon --beam-size 2"),
    *("eval", "eval missing --data missing", "caption missing missing.png", "report missing", "index missing"),
    *("export missing --format open_clip -o out", "samples missing --step 1", "pack missing -o out"),
    *("reshard -i missing -o out", "filter --name union --save-path out.npy", "inspect missing", "supervise"),
    *("submit --dry-run -- train", "submit --dry-run -- train --train-data data", "demo --no-such-flag"),
]


def names():
    for module in map(importlib.import_module, observing.MODULES):
        for name in getattr(module, "__all__", ("Decoder", "DecoderSizes", "State", "Tokenizer")):
            thing, facts = getattr(module, name), {}
            if inspect.isclass(thing) and name != "TrainConfig":
                facts["members"] = observing.members_of(thing)
                facts["abstract"] = sorted(getattr(thing, "__abstractmethods__", ()))
                facts["bases"] = [base.__name__ for base in thing.__mro__[1:-1]]
            is_made = dataclasses.is_dataclass(thing) or hasattr(thing, "_fields") or name == "DenseTower"
            if inspect.isfunction(thing) or is_made:
                facts["parameters"] = observing.parameters_of(thing)
            yield f"{module.__name__}.{name}", facts


def option(name, usage):
    flag, default = "--" + name.replace("_", "-"), plain(getattr(clipmill.TrainConfig(), name))
    choices = re.search(rf"^  {flag} {{(.*?)}}", usage, re.MULTILINE)
    if clipmill.TrainConfig.model_fields[name].annotation in (bool, bool | None):
        typed = [[flag], ["--no-" + flag[2:]]]
    else:
        guesses = (
            text for text in ("3", "0.25", "a=1", "a.py:b") if not call("train", flag, text, "--print-config")[0]
        )
        typed = [[flag, text] for text in VALUES.get(name) or (choices[1].split(",") if choices else [next(guesses)])]
    examples = [[words, observing.printed_options(*words)[name]] for words in typed]
    changed = next(words for words, value in examples if value != default)
    errors = {r: call("train", "--recipe", r, "--train-data", "data", *changed, "--print-config")[2] for r in RECIPES}
    recipes = [r for r, error in errors.items() if not re.search("belongs to|does not apply to", error)]
    recipes.sort(key=lambda recipe: name not in MEANT_FOR.get(recipe, ()))
    return {"default": default, "recipes": recipes, "examples": examples}


def job(line, defaults):
    words = observing.words_of(line, presets)
    changed = {name: value for name, value in observing.printed_options(*words).items() if value != defaults[name]}
    return {"name": observing.run_name(*words), "options": changed}


presets, file = Path(sys.argv[1], "scale_configs/recipes").resolve(), Path(sys.argv[2]).resolve()
commands = re.findall(r"^  (\w+) ", observing.output_of("--help"), re.MULTILINE)
usage, defaults = observing.output_of("train", "--help"), observing.printed_options()
surface = {
    "names": dict(names()),
    "options": {name: option(name, usage) for name in defaults},
    "arguments": {command: observing.arguments_of(command) for command in commands},
    "scales": {scale: clipmill.get_scale_config(scale) for scale in clipmill.available_scales()},
}
surface["help"] = {name: sorted(observing.flags_in_help(name) & surface["arguments"][name].keys()) for name in commands}
with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
    surface["exits"] = {line: call(*line.split())[0] for line in EXITS}
os.chdir("/")  # names depend on absolute paths
lines = JOBS + [f"--config PRESETS/{preset.name}" for preset in sorted(presets.glob("*.yaml"))]
surface["jobs"] = {line: job(line, defaults) for line in lines}
parts = (
    f'"{part}": {{\n' + ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in entries.items()) + "\n}"
    for part, entries in surface.items()
)
file.write_text("{\n" + ",\n".join(parts) + "\n}\n")
