"""The command lines of open_clip's and CLIPSelf's trainers."""

import argparse
import os
import re
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import open_clip_train.params
import pytest
import torch

from clipmill.cli import build_parser, parse_command
from clipmill.cli.train import config_of
from clipmill.config.flags import typed_options
from clipmill.config.layers import merge_layers
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.models.factory import build_model
from clipmill.options.model import ModelOptions
from clipmill.options.open_clip_compat import refuse_if_missing
from tests.support.regions import TINY_EVA, coco_scenes
from tests.support.samples import tiny_model

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "from-open-clip.md").read_text()
VALUES = {"--aug-cfg": "scale=(0.5,1)", "--opt-kwargs": "a=1", "--report-to": "wandb", "--dist-backend": "gloo"}
VALUES |= {"--dist-url": "env://", "--lr-scheduler": "const", "--torchcompile-mode": "default"}


def open_clips_flags():
    """Each with a value that open_clip takes."""
    interrupt = mock.patch.object(argparse.ArgumentParser, "parse_args", side_effect=StopIteration, autospec=True)
    with interrupt as parse, pytest.raises(StopIteration):
        open_clip_train.params.parse_args([])
    for flag, action in parse.call_args.args[0]._option_string_actions.items():
        value = VALUES.get(flag) or next(iter(action.choices or ()), {int: 2, float: 0.5}.get(action.type, "x"))
        if action.dest != "help":
            yield [flag] if action.nargs == 0 else [flag, str(value)]


def test_each_flag_of_open_clips_is_supported_or_needless_or_documented_as_lacking(logged):
    table = PAGE.partition("## What clipmill lacks")[2].partition("Also missing")[0]
    documented, parser = re.findall(r"`(--[\w*-]+)`", table), build_parser("train")
    supported, needless, lacking = [], [], []
    for words in open_clips_flags():
        logged.clear()
        if words[0] not in parser._option_string_actions:
            with pytest.raises(InputError, match=f"{words[0]} is open_clip's, but clipmill lacks"):
                refuse_if_missing(words[0][2:].replace("-", "_"))
            lacking.append(words[0])
        elif given := merge_layers(("", typed_options(parser.parse_args(words)))).model_fields_set:
            assert given <= TrainConfig.model_fields.keys()
            supported.append(words[0])
        else:
            assert "is not needed" in logged[0], words
            needless.append(words[0])
    assert len(supported) > 90
    assert [
        flag for flag in supported + needless + lacking if any(map(partial(fnmatchcase, flag), documented))
    ] == lacking
    assert [each for each in documented if not any(fnmatchcase(flag, each) for flag in lacking)] == []


def test_synthetic_data_needs_no_files_and_debug_lists_the_parameters(runs, cli, logged):
    options = {"train_data": None, "max_steps": None, "epochs": 1, "train_num_samples": 24}
    cli(*runs.words(dataset_type="synthetic", debug=True, **options))
    assert list(runs.series()) == [1, 2]
    assert "parameter visual.proj: [32, 16], weight decay 0.2, 1 of the learning rate" in logged
    assert "option train_num_samples: 24" in logged


def as_its_own_node():
    os.environ["LOCAL_RANK"] = "0"


@pytest.mark.slow
def test_each_node_keeps_a_log_and_fsdp_need_not_reshard(runs):
    runs.finish("usual", ranks=2, fsdp=True, accum_freq=2, max_steps=3)
    options = {"fsdp_no_reshard_after_forward": True, "fsdp_offload_cpu": True, "log_local": True}
    job = runs.start(ranks=2, before=as_its_own_node, fsdp=True, accum_freq=2, max_steps=3, **options)
    assert not any(job.wait()), job.stderr
    runs.assert_same_bits("run", "usual")
    assert "Finished at step 3" in (runs.output_dir / "run" / "out-1.log").read_text()
    assert "--fsdp-offload-cpu has no effect on the CPU" in job.stderr


CLIPSELF = (
    "--batch-size=2 --lr=1e-5 --wd=0.1 --epochs=1 --pretrained eva --warmup 1 --zeroshot-frequency 1 --alpha 0.7 "
    "--test-type coco_panoptic --extract-type=v2 --downsample-factor 16 --lock-image --save-frequency 6"
)


@pytest.mark.parametrize(
    ("kind", "recipe", "regions"),
    [
        ("grid_distill", "clipself", "grid"),
        ("proposals_distill", "clipself", "proposals"),
        ("region_clip", "regionclip", None),
    ],
)
def test_clipselfs_flags_are_translated(kind, recipe, regions):
    line = f"{CLIPSELF} --dataset-type {kind} --model EVA02-CLIP-L-14-336 --cache-dir eva.pt --embed-path e.npy"
    config = config_of(parse_command("train", [*line.split(), "--lock-image-unlocked-groups", "24"]))
    assert config.recipe == recipe
    assert config.regions == regions
    assert config.det_image_size == 1024
    assert config.model == "EVA02-L-14-336"
    assert config.pretrained == "eva.pt"
    assert config.cache_dir is None
    assert config.train_blocks == 24
    assert config.lock_image is False
    assert config.val_class_embeddings == "e.npy"
    with pytest.raises(InputError, match="--extract-type v1 is not supported"):
        config_of(parse_command("train", [*line.split(), "--extract-type", "v1"]))


def in_evas_layout(name):
    renamed = {"trunk.": "", "mlp.norm": "mlp.ffn_ln", "attn.norm": "attn.inner_attn_ln", "mlp.fc1_g": "mlp.w1"}
    renamed |= {"mlp.fc1_x": "mlp.w2", "mlp.fc2": "mlp.w3", "q_proj.bias": "q_bias", "v_proj.bias": "v_bias"}
    for timms, evas in renamed.items() if name.startswith("visual.") else ():
        name = name.replace(timms, evas)
    return name


@pytest.mark.slow
def test_clipselfs_command_line_trains_the_last_blocks_of_evas_weights(runs, cli, tmp_path):
    instances, panoptic, _ = coco_scenes(tmp_path / "coco", train=4, val=2)
    model = tiny_model(tmp_path / "model", TINY_EVA, custom_text=True)
    start = build_model(ModelOptions(model=model)).model.state_dict()
    theirs = {in_evas_layout(name): tensor for name, tensor in start.items()}
    torch.save(theirs | {"visual.rope.freqs_cos": torch.zeros(16, 16)}, tmp_path / "eva.pt")
    np.save(tmp_path / "classes.npy", np.random.default_rng(0).normal(size=(10, 16)).astype("float32"))
    cli(
        *("train", *CLIPSELF.split(), "--dataset-type", "grid_distill", "--lock-image-unlocked-groups", 1),
        *("--model", model, "--cache-dir", tmp_path / "eva.pt", "--det-image-size", 24, "--train-data", instances),
        *(
            "--val-data",
            panoptic,
            "--embed-path",
            tmp_path / "classes.npy",
            "--train-image-root",
            tmp_path / "coco/train",
        ),
        *("--logs", runs.output_dir, "--name", "run", "--workers", 0, "--precision", "fp32", "--report-to", "none"),
    )
    changed = [name for name, tensor in runs.latest()["state_dict"].items() if not torch.equal(tensor, start[name])]
    assert {name[:21] for name in changed} == {"visual.trunk.blocks.1"}
    assert runs.series(key="eval/box_things_top1")
