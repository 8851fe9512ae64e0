"""Runs under FSDP, whose checkpoints are folders."""

import hashlib
import os
import pickle
import shutil
import signal
from functools import partial

import open_clip
import pytest
import torch

import clipmill
from clipmill.checkpoint.checksum import save_sealed
from clipmill.distributed import join_world
from clipmill.errors import InputError
from tests.support import sabotage
from tests.support.gradients import assembled, first_batches
from tests.support.processes import on_ranks
from tests.support.runs import flip_a_bit
from tests.support.samples import TINY_CONVNEXT, TINY_RESNET, TINY_VIT, tiny_model


def held_after_a_step(cases):
    """The elements of the weights, the gradients and each moment on this rank, and of the weights inside a block."""

    def own(tensors):
        return sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in tensors)

    def measure(options):
        plan, parts, loader = assembled(options, world)
        model, optimizer, during, gradients = parts.built.model, parts.state.optimizer, [], []
        units = parts.method.objective.sharding_units()
        units[-1].register_forward_pre_hook(lambda *_: during.append(own(units[0].parameters())))
        optimizer.register_step_pre_hook(lambda *_: gradients.append(own(p.grad for p in model.parameters())))
        parts.update(first_batches(plan, loader, world)[0], 0, 1e-3)
        moments = [own(state[kind] for state in optimizer.state.values()) for kind in ("exp_avg", "exp_avg_sq")]
        total, first_unit = (sum(p.numel() for p in module.parameters()) for module in (model, units[0]))
        return [count / total for count in (own(model.parameters()), *gradients, *moments)] + [max(during) / first_unit]

    with join_world("cpu") as world:
        return [measure(options) for options in cases]


@pytest.mark.slow
def test_each_rank_holds_its_share_of_weights_gradients_and_moments(runs, tmp_path):
    cases = [{}, {"fast_towers": False}]
    cases += [{"model": tiny_model(tmp_path / str(n), v)} for n, v in enumerate((TINY_RESNET, TINY_CONVNEXT))]
    for shares in on_ranks(2, held_after_a_step, [runs.options | {"fsdp": True, "accum_freq": 2} | c for c in cases]):
        assert shares == [pytest.approx([0.5] * 5, abs=0.01)] * 4


@pytest.mark.parametrize(
    ("ranks", "vision", "options"),
    [
        (2, TINY_RESNET, {"siglip": True, "precision": "amp_bf16"}),
        (3, TINY_VIT | {"patch_dropout": 0.3}, {"accum_freq": 2, "grad_clip_norm": 1, "grad_checkpointing": True}),
    ],
    ids=["two ranks", "three ranks"],
)
@pytest.mark.slow
def test_a_run_killed_in_a_step_and_in_a_save_ends_with_the_same_bits(runs, tmp_path, ranks, vision, options):
    options |= {"model": tiny_model(tmp_path, vision), "ranks": ranks, "fsdp": True, "global_batch_size": 13}
    options |= {"save_every_steps": 2, "keep_checkpoints": 2}
    runs.finish("unbroken", **options)
    for fault, step, saved in ((sabotage.die_in_step, 4, [2]), (sabotage.die_while_saving, 6, [2, 4])):
        assert -signal.SIGKILL in runs.start(before=partial(fault, step), **options).wait()
        assert runs.saved_steps() == saved
        assert runs.latest()["step"] == saved[-1]
    assert list(runs.checkpoints().glob(".step_6.pt.*"))
    assert "Warning" not in runs.finish(**options).stderr
    runs.assert_same_bits("run", "unbroken")
    assert sorted(os.listdir(runs.checkpoints())) == ["epoch_latest.pt", "step_6.pt", "step_8.pt"]


@pytest.mark.slow
def test_a_run_moves_between_layouts_and_evaluates_as_one_process_does(runs, classes):
    # Three ranks have 8, 8 and 7 of the 23 images: two batches of 7, or one.
    options = {"global_batch_size": 20, "max_steps": 6, "grad_clip_norm": 1, "eps": 1e-4, "lr": 3e-3}
    options |= {"zeroshot_data": classes, "eval_every_steps": 1}
    runs.train("plain", **options)
    for ranks, fsdp, stop in ((3, True, 2), (2, True, 3), (2, None, 4), (None, True, 5), (2, True, 6)):
        runs.finish(ranks=ranks, fsdp=fsdp, stop_after_step=stop, **options)
        assert (runs.checkpoints() / f"step_{stop}.pt").is_dir() == bool(fsdp)
    for key in ("loss", "grad_norm", "eval/zeroshot_top5", "eval/zeroshot_mean_per_class_recall"):
        assert runs.series("run", key) == pytest.approx(runs.series("plain", key), rel=1e-4)
    ours, plain = runs.latest(), runs.latest("plain")
    torch.testing.assert_close(ours["state_dict"], plain["state_dict"], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(runs.moments(), plain["optimizer_state"], atol=1e-5, rtol=1e-3)

    model = open_clip.create_model(runs.options["model"])
    open_clip.load_checkpoint(model, str(runs.checkpoints() / "epoch_latest.pt"))
    places = (runs.output_dir / "run", runs.checkpoints() / "step_6.pt", runs.checkpoints() / "epoch_latest.pt")
    for loaded in (model, *(clipmill.load(place).model for place in places)):
        torch.testing.assert_close(loaded.state_dict(), ours["state_dict"], rtol=0, atol=0)


@pytest.mark.slow
def test_float16_and_a_nan_on_one_rank_skip_the_steps_that_ddp_does(runs):
    options = {"ranks": 2, "precision": "amp", "grad_clip_norm": 1, "max_steps": 14, "save_every_steps": 1}
    options |= {"before": partial(sabotage.poison, {13}, rank=1)}
    runs.finish("ddp", **options)
    runs.finish(fsdp=True, **options)
    for key in ("loss_scale", "skipped_steps"):
        assert runs.series("run", key) == runs.series("ddp", key)
    assert 1 < runs.series("run", "skipped_steps")[14] < 10
    assert runs.series("run", "grad_norm")[14] == pytest.approx(runs.series("ddp", "grad_norm")[14], rel=0.02)
    before, after, later = (
        torch.load(runs.checkpoints() / f"step_{n}.pt/weights.pt")["state_dict"] for n in (12, 13, 14)
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not torch.equal(later["visual.proj"], after["visual.proj"])


@pytest.mark.slow
def test_compiled_towers_train_as_eager_ones_do(runs):
    runs.train("eager", max_steps=2)
    runs.finish(ranks=1, fsdp=True, torchcompile=True, torchcompile_backend="aot_eager", max_steps=2)
    assert runs.series() == pytest.approx(runs.series("eager"), rel=1e-4)


@pytest.mark.slow
def test_damage_to_any_file_is_noticed_and_the_checkpoint_before_is_used(runs, tmp_path, logged):
    runs.finish(ranks=2, fsdp=True, save_every_steps=4)
    newest = runs.checkpoints() / "step_8.pt"
    assert sorted(os.listdir(newest)) == [".metadata", "__0_0.distcp", "__1_0.distcp", "weights.pt"]
    for file in newest.iterdir():
        sound = file.read_bytes()
        for spoil in (partial(file.write_bytes, flip_a_bit(sound)), file.unlink):
            spoil()
            with pytest.raises(InputError, match=r"step_8\.pt is damaged"):
                runs.train("other", resume=newest)
        file.write_bytes(sound)
    (newest / "__1_0.distcp").write_bytes(b"")
    assert runs.train(stop_after_step=5).step == 5
    assert any("step_8.pt is damaged (__1_0.distcp" in line for line in logged)
    assert (runs.checkpoints() / "step_8.pt.set-aside-1" / "weights.pt").exists()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_metadata_runs_no_code_and_a_newer_format_is_refused(runs, tmp_path):
    folder = runs.train(fsdp=True, stop_after_step=1).checkpoint
    head = torch.load(folder / "weights.pt")
    (folder / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    head["folder"]["sha256"][".metadata"] = hashlib.sha256((folder / ".metadata").read_bytes()).hexdigest()
    save_sealed(head, folder / "weights.pt")
    with pytest.raises(InputError, match="is not plain metadata"):
        runs.train()
    assert not (tmp_path / "sprung").exists()
    save_sealed(head | {"folder": {"format": 2}}, folder / "weights.pt")
    with pytest.raises(InputError, match="format 2, from a newer clipmill"):
        runs.train()


def test_the_latest_weights_resume_only_beside_their_folder(runs, tmp_path, logged):
    runs.train(fsdp=True, stop_after_step=3)
    latest = runs.checkpoints() / "epoch_latest.pt"
    runs.train("branch", resume=latest, stop_after_step=4)
    runs.train("tuned", resume=shutil.copy(latest, tmp_path), stop_after_step=1)
    assert (list(runs.series("branch")), list(runs.series("tuned"))) == ([4], [1])
    assert any("comes without its optimizer state" in line for line in logged)


@pytest.mark.parametrize("flag", ["output_dir", "remote_sync"])
@pytest.mark.slow
def test_folders_go_to_a_bucket_whole_from_nodes_that_share_no_disk(runs, bucket, tmp_path, flag):
    options = {"ranks": 2, "fsdp": True, "save_every_steps": 2, "keep_checkpoints": 2}
    runs.finish("unbroken", **options)
    options |= {flag: bucket.url, "before": partial(sabotage.live_on_nodes, tmp_path / "nodes", 1)}
    runs.finish(stop_after_step=4, **options)
    bucket.put("run/checkpoints/step_6.pt/__2_0.distcp", b"from a job with three ranks, killed while it saved")
    bucket.put("run/checkpoints/step_4.pt/__1_0.distcp", b"damaged")
    shutil.rmtree(runs.output_dir / "run", ignore_errors=True)
    assert "step_4.pt is damaged (__1_0.distcp" in runs.finish(**options).stderr
    folders = ["step_4.pt.set-aside-1", "step_6.pt", "step_8.pt"]
    files = [".metadata", "__0_0.distcp", "__1_0.distcp", "weights.pt"]
    assert bucket.keys("run/checkpoints/") == ["epoch_latest.pt", *(f"{a}/{b}" for a in folders for b in files)]
    runs.download(bucket)
    runs.assert_same_bits("run", "unbroken")
    loaded = clipmill.load(f"{bucket.url}/run").model
    torch.testing.assert_close(loaded.state_dict(), runs.latest()["state_dict"], rtol=0, atol=0)
