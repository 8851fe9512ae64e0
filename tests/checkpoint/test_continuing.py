import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F

import clipmill
from clipmill.errors import InputError
from clipmill.report.history import read_history
from clipmill.run.step_samples import list_samples
from tests.support.pools import make_pool, uid
from tests.support.runs import Runs
from tests.support.samples import pair_shards

POSITIONS = "visual.positional_embedding"


@pytest.fixture(scope="module")
def family(tmp_path_factory, model, shards):
    """`unbroken` has all 8 steps, and `parent` has stopped after 4."""
    runs = Runs(tmp_path_factory.mktemp("family"), model, shards)
    runs.train("unbroken", ema_decay=0.9)
    runs.train("parent", ema_decay=0.9, stop_after_step=4)
    return runs


def go_on(runs, name, parent="parent", **options):
    """With no option of the parent's repeated."""
    own = {"continue_from": runs.output_dir / parent, "output_dir": runs.output_dir, "name": name, "device": "cpu"}
    return clipmill.train(own | options)


def keys(runs, name, steps):
    return [entry["key"] for step in steps for entry in list_samples(runs.output_dir / name, step, {})]


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_with_nothing_changed_it_has_the_bits_of_an_unbroken_run_and_outlives_its_parent(family):
    parent = shutil.copytree(family.output_dir / "parent", family.output_dir / "copy", symlinks=True)
    before = files_of(parent)
    first = go_on(family, None, "copy", stop_after_step=6)
    assert files_of(parent) == before
    shutil.rmtree(parent)
    assert go_on(family, None, "copy").folder == first.folder
    name = first.folder.name
    assert family.series(name) == {step: loss for step, loss in family.series("unbroken").items() if step > 4}
    for part in ("state_dict", "state_dict_ema", "optimizer_state", "guard"):
        torch.testing.assert_close(family.latest(name)[part], family.latest("unbroken")[part], rtol=0, atol=0)
    assert read_history(first.folder, name).series["loss"].values == list(family.series("unbroken").values())
    assert f"Continues {parent}/checkpoints/step_4.pt" in (first.folder / "report.html").read_text()


@pytest.mark.parametrize("fsdp", [False, True])
def test_sizes_and_loss_change_and_the_state_follows(family, fsdp):
    parent = "parent"
    if fsdp:
        family.train(parent := "sharded", ema_decay=0.9, stop_after_step=4, fsdp=True)
    changes = {"force_image_size": 24, "force_context_length": 30, "force_patch_dropout": 0.25, "siglip": True}
    result = go_on(family, f"larger {fsdp}", parent, **changes, global_batch_size=7, lr=0, max_steps=5, fsdp=False)
    before, after = family.latest("parent"), family.latest(result.folder.name)
    for part in ("state_dict", "state_dict_ema"):
        assert after[part]["positional_embedding"].shape == (30, 8)
        assert after[part]["logit_bias"] == -10
    cells = before["state_dict"][POSITIONS][1:].T.reshape(1, -1, 4, 4)
    expected = F.interpolate(cells, (6, 6), mode="bicubic", antialias=True)[0].flatten(1).T
    torch.testing.assert_close(after["state_dict"][POSITIONS][1:], expected)
    steps = {name: int(after["optimizer_state"][name]["step"]) for name in (POSITIONS, "visual.proj", "logit_bias")}
    assert steps == {POSITIONS: 5, "visual.proj": 5, "logit_bias": 1}
    assert after["ema_mass"] == pytest.approx(1 - 0.9**5)
    assert after["samples_seen"] == family.series(result.folder.name, "samples_seen")[5] == 4 * 12 + 7
    assert keys(family, result.folder.name, [5]) == keys(family, "unbroken", [5])[:7]
    back = go_on(family, f"back {fsdp}", result.folder.name, siglip=False, max_steps=6)
    assert clipmill.load(back.folder).model.logit_bias is None


@pytest.mark.parametrize("order", ["indexed", "lanes"])
def test_a_source_that_stays_goes_on_where_it_was(runs, shards, tmp_path, order, logged):
    other, third = (pair_shards(tmp_path / str(first), 40, 10, first=first) for first in (100, 200))
    runs.train("parent", train_data=f"{shards}::{other}", data_order=order, max_steps=3)
    mixture = {"train_data": f"{third}::{shards}", "train_data_upsampling_factors": "1::2"}
    go_on(runs, "child", **mixture, global_batch_size=25, max_steps=8, stop_after_step=4)
    assert any("source 1 is new to the run; source 2 continues where it stopped" in line for line in logged)
    seen = [key for key in keys(runs, "parent", range(1, 4)) + keys(runs, "child", range(4, 9)) if int(key) < 100]
    assert sorted(map(int, seen[:100])) == list(range(100))


@pytest.mark.parametrize("order", ["indexed", "lanes"])
def test_new_captions_do_not_start_a_source_again(runs, tmp_path, order):
    pool = make_pool(tmp_path / "pool", 48)
    (tmp_path / "new.csv").write_text("uid,caption\n" + "".join(f"{uid(n)},a new caption\n" for n in range(48)))
    runs.train("parent", train_data=pool, data_order=order, max_steps=2)
    go_on(runs, "child", caption_table=tmp_path / "new.csv", max_steps=4)
    assert len({*keys(runs, "parent", [1, 2]), *keys(runs, "child", [3, 4])}) == 48


def test_a_branch_that_cools_down_does_not_warm_up_again(family):
    go_on(family, "cooled", phases=[{"max_steps": 2, "lr_scheduler": "linear"}])
    assert list(family.series("cooled", "lr").values()) == pytest.approx([1e-3, 5e-4])


def test_an_extended_run_warns_of_the_jump_and_takes_a_new_warmup(family, logged):
    for name in ("extended", "rewarmed"):
        shutil.copytree(family.output_dir / "unbroken", family.output_dir / name, symlinks=True)
    family.train("extended", ema_decay=0.9, max_steps=40, stop_after_step=9)
    assert any("jumps from 6.70e-05 to 9.40e-04 after step 8" in line and "--rewarmup 2" in line for line in logged)
    logged.clear()
    for stop in (9, 12):
        family.train("rewarmed", ema_decay=0.9, max_steps=40, rewarmup=3, stop_after_step=stop)
    assert not any("jumps" in line for line in logged)
    cosine = [5e-4 * (1 + math.cos(math.pi * (step - 2) / 38)) for step in range(8, 12)]
    expected = [rate * share for rate, share in zip(cosine, (1 / 3, 2 / 3, 1, 1), strict=True)]
    assert list(family.series("rewarmed", "lr").values())[8:] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "parent", "options", "message"),
    [
        ("parent", "parent", {}, "is its parent's folder"),
        ("unbroken", "parent", {}, "did not start from"),
        ("new", "nowhere", {}, "There is no checkpoint"),
        ("new", "unbroken", {}, "has taken 8 steps.*raise --max-steps"),
        ("new", "parent", {"force_quick_gelu": True}, "(?s)may not change during a run.*quick_gelu"),
        ("new", "parent", {"opt": "muon"}, "--opt was adamw"),
        ("new", "parent", {"resume": "weights.pt"}, "not both"),
    ],
)
def test_refusals(family, name, parent, options, message):
    with pytest.raises(InputError, match=message):
        go_on(family, name, parent, **options)


def test_a_refused_resume_names_the_way_on(family):
    with pytest.raises(InputError, match="--continue-from, in place of --resume") as refusal:
        family.train("named", resume=family.checkpoints("parent") / "step_4.pt", global_batch_size=6)
    assert "--name" not in str(refusal.value)


def test_a_command_in_the_parents_options_is_not_taken_over(family, tmp_path):
    stored = family.latest("parent")
    stored["run"]["config"]["train_data"] = f"pipe:touch {tmp_path / 'ran'}"
    torch.save(stored, tmp_path / "theirs.pt")
    with pytest.raises(InputError, match="runs code, so it is not inherited"):
        go_on(family, "careful", tmp_path / "theirs.pt")
    assert not (tmp_path / "ran").exists()


def test_the_options_and_the_plan_show_before_training(family, cli):
    words = ["train", "--continue-from", family.output_dir / "parent", "--output-dir", family.output_dir, "--json"]
    [options] = cli(*words, "--print-config", "--wd", 0.5)
    assert (options["lr"], options["wd"], options["ema_decay"]) == (1e-3, 0.5, 0.9)
    [plan] = cli(*words, "--dry-run", "--global-batch-size", 20, "--total-samples", 150)
    assert (plan["completed_steps"], plan["total_steps"]) == (4, 4 + (150 - 48) // 20)


@pytest.mark.slow
def test_from_one_bucket_folder_to_another(family, bucket):
    home = bucket.url
    family.train("parent", output_dir=home, stop_after_step=4)
    phases = [{"max_steps": 2}, {"max_steps": 2}]
    clipmill.train({"continue_from": f"{home}/parent", "output_dir": home, "name": "child", "phases": phases})
    folder = bucket.download("child", family.output_dir / "downloaded")
    assert read_history(folder, "child").series["loss"].values == list(family.series("unbroken").values())
    assert json.loads((folder / "course.json").read_text())["parent"]["step"] == 4
