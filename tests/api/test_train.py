"""`clipmill.train`: its options, data in memory, the callback and the result."""

import json
import os

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
import yaml
from PIL import Image

import clipmill
from clipmill import ClipmillError, InputError
from clipmill.sources.snapshots import save_snapshot
from tests.support.processes import on_ranks
from tests.support.samples import caption, picture

SHORT = {"max_steps": 2, "warmup": 1}


class Pairs(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return Image.open(self.rows[number]["image"]), self.rows[number]["caption"]


@pytest.fixture
def rows(tmp_path):
    for number in range(24):
        picture(number).save(tmp_path / f"{number}.png")
    return [{"image": str(tmp_path / f"{number}.png"), "caption": caption(number)} for number in range(24)]


def test_keywords_override_a_yaml_file(runs, tmp_path):
    options = {name: value if isinstance(value, int | float) else str(value) for name, value in runs.options.items()}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(options))
    result = clipmill.train(tmp_path / "job.yaml", name="run", **SHORT)
    assert result.total_steps == 2
    assert runs.series(key="lr")[1] == options["lr"]


def test_data_in_memory_trains_as_a_csv_file_of_it_does(runs, rows, tmp_path):
    pd.DataFrame(rows).to_csv(tmp_path / "pairs.csv", index=False)
    runs.train("csv", train_data=tmp_path / "pairs.csv", **SHORT)
    embedded = [row | {"image": Image.open(row["image"]).copy()} for row in rows]
    kinds = {
        "frame": pd.DataFrame(rows, index=range(100, 76, -1)),
        "hugging_face": datasets.Dataset.from_list(embedded[::-1]).select(range(23, -1, -1)),
        "torch": Pairs(rows),
    }
    for name, data in kinds.items():
        runs.train(name, train_data=data, **SHORT)
        runs.assert_same_bits("csv", name)


def test_a_run_does_not_resume_on_other_pixels(runs):
    def pairs(shade):
        return [(Image.new("RGB", (20, 20), (shade, number, 0)), caption(number)) for number in range(12)]

    runs.train(train_data=pairs(1), stop_after_step=1, **SHORT)
    with pytest.raises(InputError, match="data"):
        runs.train(train_data=pairs(2), **SHORT)
    assert runs.train(train_data=pairs(1), **SHORT).finished


def test_rows_may_share_an_image_that_pillow_has_not_decoded(tmp_path):
    picture(0, (600, 600)).save(tmp_path / "large.png")
    with Image.open(tmp_path / "large.png") as shared:
        table = pd.read_json(save_snapshot([(shared, word) for word in "abcd"]), lines=True)
    assert {Image.open(name).tobytes() for name in table["image"]} == {picture(0, (600, 600)).tobytes()}


def test_a_part_of_an_image_folder_keeps_its_class_names(classes):
    whole = torchvision.datasets.ImageFolder(classes)
    part = torch.utils.data.Subset(torch.utils.data.Subset(whole, range(23)), [22, 0])
    labels = [json.loads(line)["label"] for line in save_snapshot(part).read_text().splitlines()]
    assert labels == [whole.classes[number].replace("_", " ") for number in (-1, 0)]


def test_a_missing_image_is_said_to_be_missing_from_the_working_directory(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=rf"no file dog\.png under {tmp_path};"):
        runs.train(train_data=[("dog.png", "a dog")])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"image": ["a.png"], "caption": ["a"]}, "dict of columns"),
        (iter([]), "cannot be read by index"),
        (pd.DataFrame({"image": []}), "no samples"),
        ([(torch.zeros(3, 8, 8), "a")], "before any transform"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), "Give one of them"),
    ],
)
def test_data_that_cannot_be_used_is_refused(runs, data, message):
    with pytest.raises(InputError, match=message):
        runs.train(train_data=data)


def test_a_run_that_its_callback_stopped_resumes_exactly_and_returns_its_metrics(runs, shards):
    runs.options |= {"max_steps": 4, "val_data": shards, "val_num_samples": 12, "eval_every_steps": 2}
    runs.options |= {"best_metric": "val_loss", "lr": 0.01}
    events = []
    result = runs.train("whole", callback=events.append)
    assert {event.step: event.metrics["loss"] for event in events if event.kind == "step"} == runs.series("whole")
    scores = runs.series("whole", "eval/val_loss")
    assert {event.step: event.metrics["eval/val_loss"] for event in events if event.kind == "evaluation"} == scores
    assert result.metrics["eval/val_loss"] == scores[4]
    assert result.best_step == min((2, 4), key=scores.get)
    assert torch.load(result.best_checkpoint, weights_only=True)["step"] == result.best_step

    assert runs.train(callback=lambda event: event.step == 1).step == 1
    stopped = runs.train(callback=lambda event: event.kind == "evaluation")
    assert (stopped.step, stopped.finished) == (2, False)
    assert runs.latest()["step"] == 2
    runs.train()
    runs.assert_same_bits("whole", "run")


def test_only_a_boolean_from_the_callback_stops_the_run(runs):
    answers = [12, ["a line of a plot"], np.zeros(2), np.float32(1) > 0]
    assert runs.train(callback=lambda event: answers[event.step - 1]).step == 4


def test_a_callback_that_fails_loses_no_work(runs):
    with pytest.raises(ClipmillError, match="failed at step 2 with ZeroDivisionError"):
        runs.train(callback=lambda event: 1 / (event.step - 2) > 0)
    assert runs.latest()["step"] == 2


def _stop_on_one_rank_and_disagree_on_data(options):
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo")
    step = clipmill.train(options, name="run", callback=(lambda event: event.step == 3) if rank else None).step
    with pytest.raises(InputError, match="Rank 1 was given other data"):
        clipmill.train(options, name="other", train_data=[(picture(rank), "a dog")] * 12)
    return step


@pytest.mark.slow
def test_one_rank_stops_all_and_ranks_must_have_the_same_data(runs):
    assert on_ranks(2, _stop_on_one_rank_and_disagree_on_data, runs.options) == [3, 3]
