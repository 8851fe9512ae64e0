"""Frozen features are computed once, and a run is the same with the cache, without it, and with a damaged one."""

import shutil
from collections import Counter

import pytest
import torch

import clipmill
from clipmill.data.views import view_of, view_seed
from clipmill.distributed import World, join_world
from clipmill.errors import InputError
from clipmill.run.step_samples import list_samples
from clipmill.sources.records import Record
from clipmill.towers.frozen_part import FrozenPart
from tests.equivalence.test_fast_paths import model_named, timm_tower
from tests.support.gradients import assembled, first_batches
from tests.support.jobs import JOBS
from tests.support.processes import on_ranks
from tests.support.published import tiny_encoders
from tests.support.samples import TINY_RESNET, TINY_TEXT, TINY_VIT, pair_shards, tiny_model

CPU = World(torch.device("cpu"))
PARTLY_FROZEN = {"unfreeze_blocks": 1, "lock_text": True, "views": 1}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return pair_shards(tmp_path_factory.mktemp("few"), 16)


@pytest.fixture
def runs(runs, few, tmp_path):
    """Three passes, in six steps."""
    runs.options |= {"train_data": few, "global_batch_size": 8, "max_steps": 6, "feature_cache": tmp_path / "cache"}
    return runs


@pytest.fixture
def computed(monkeypatch):
    """The samples that each side's frozen part has computed for the cache, which on the CPU it does one by one."""
    counts, use = Counter(), FrozenPart.use

    def counting(part, caching):
        compute = part.compute
        part.compute = lambda batch: counts.update([part.side]) or compute(batch)
        use(part, caching)

    monkeypatch.setattr(FrozenPart, "use", counting)
    return counts


def cold_and_warm(options, world=CPU):
    """The loss and the gradients of the first step, twice over."""
    plan, parts, loader = assembled(options, world)
    results = []
    for _ in range(2):
        [batches] = first_batches(plan, loader, world)
        loss = parts.update.grad_cache(batches, 0)
        gradients = torch.cat([p.grad.flatten() for p in parts.built.model.parameters() if p.grad is not None])
        parts.state.optimizer.zero_grad()
        results.append((loss, gradients))
    misses = {name: len(tensor) for name, tensor in batches[0].items() if name.endswith("/keys")}
    return results, misses


def summary_of(runs, **options):
    summary = assembled(runs.options | options, CPU)[1].summary
    return {name.removesuffix(" cache"): line for name, line in summary.items() if name.endswith(" cache")}


def assert_same_losses(runs, first, second):
    assert runs.series(first) == pytest.approx(runs.series(second), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "options", "sides"),
    [
        ("vit", {"lock_image": True}, ["image"]),
        ("vit", {"unfreeze_blocks": 0, "lock_text": True}, ["image", "text"]),
        ("vit", {"lock_image": True, "lock_text": True, "fast_towers": False}, ["image", "text"]),
        ("vit-mean", PARTLY_FROZEN | {"accum_freq": 2, "kept_graphs": 1}, ["image", "text"]),
        ("eva02", PARTLY_FROZEN | {"lora_rank": 2, "grad_checkpointing": True}, ["image", "text"]),
        ("hf-siglip", PARTLY_FROZEN | {"accum_freq": 2}, ["image", "text"]),
        pytest.param("hf-clip", PARTLY_FROZEN, ["image", "text"], marks=pytest.mark.slow),
        pytest.param(
            "timm-token", PARTLY_FROZEN | {"precision": "amp_bf16"}, ["image", "text"], marks=pytest.mark.slow
        ),
    ],
)
def test_a_miss_and_a_hit_give_the_uncached_gradients(runs, tmp_path, model, options, sides):
    options = runs.options | {"model": model_named(model, tmp_path / "model"), "views": 1} | options
    (cold, warm), misses = cold_and_warm(options)
    assert misses == {f"{side}/keys": 0 for side in sides}
    torch.testing.assert_close(warm, cold, rtol=0, atol=0)
    [plain, _], _ = cold_and_warm(options | {"cache_features": False})
    tolerance = 1e-4 if options["precision"] == "fp32" else 5e-2
    assert cold[0].item() == pytest.approx(plain[0].item(), rel=tolerance)
    assert (cold[1] - plain[1]).norm() < tolerance * plain[1].norm()


@pytest.mark.parametrize(
    "job", ["caption", "supcon", "dual encoder", pytest.param("distillation", marks=pytest.mark.slow)]
)
def test_other_recipes_cache_too(runs, tmp_path, classes, job):
    frozen = {"unfreeze_blocks": 1} if job == "supcon" else {"lock_image": True}
    options = runs.options | JOBS[job](tmp_path, classes) | frozen | {"views": 1, "aug_ramp_start": None}
    options |= {"global_batch_size": 12, "lock_text_unlocked_layers": 0}
    (cold, warm), misses = cold_and_warm(options)
    assert misses["image/keys"] == 0
    [plain, _], _ = cold_and_warm(options | {"cache_features": False})
    torch.testing.assert_close((cold, warm), (plain, plain), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model", ["vit", "hf-siglip", pytest.param("timm-siglip", marks=pytest.mark.slow)])
def test_the_block_after_a_frozen_prefix_has_the_librarys_gradients(runs, tmp_path, model):
    """Its norm is folded into its projections, which shows only once that is no longer the identity."""
    options = runs.options | {"model": model_named(model, tmp_path / "model"), "unfreeze_blocks": 2, "lock_text": True}
    gradients = []
    for fast in (True, False):
        plan, parts, loader = assembled(options | {"fast_towers": fast, "cache_features": False}, CPU)
        trained = [parameter for parameter in parts.built.model.parameters() if parameter.requires_grad]
        torch.manual_seed(0)
        for vector in (parameter for parameter in trained if parameter.ndim == 1):
            vector.data += 0.3 * torch.randn_like(vector)
        parts.update.grad_cache(first_batches(plan, loader, CPU)[0], 0)
        gradients.append([parameter.grad for parameter in trained])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_each_input_is_computed_once_and_no_state_of_the_cache_changes_a_bit(runs, tmp_path, computed, logged):
    runs.options |= PARTLY_FROZEN | {"accum_freq": 2, "views": 2}
    runs.train("plain", cache_features=False)
    assert not (tmp_path / "cache").exists()
    runs.train("unbroken")
    assert_same_losses(runs, "unbroken", "plain")
    visits = [each for step in range(1, 7) for each in list_samples(runs.output_dir / "unbroken", step, {})]
    # The count of FLOPs takes the first micro-batch once more.
    assert computed["image"] == 4 + len({(each["key"], str(each["crop"])) for each in visits})
    assert computed["text"] <= 4 + 16

    computed.clear()
    runs.train(stop_after_step=2)
    assert not computed
    for path in (tmp_path / "cache").glob("*/[!.]*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size - 700] + b"torn" * 100)
    runs.train(stop_after_step=3, workers=1)
    shutil.rmtree(tmp_path / "cache")
    runs.train(stop_after_step=5, feature_cache_gb=2e-5)
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").glob("*/*")) <= 20_000
    assert any("it is full" in message for message in logged)
    (tmp_path / "file").touch()
    runs.train(feature_cache=tmp_path / "file")
    assert any("cannot be used" in message for message in logged)
    runs.assert_same_bits("run", "unbroken")


def test_other_weights_precision_size_or_augmentation_never_hit(runs, tmp_path):
    options = runs.options | PARTLY_FROZEN | {"global_batch_size": 16}
    cold_and_warm(options)

    def hits(**changes):
        plan, _, loader = assembled(options | changes, CPU)
        [[batch]] = first_batches(plan, loader, CPU)
        return len(batch["image/hits"]), len(batch["text/hits"]) > 0

    assert hits(lr=0.5) == (16, True)
    assert hits(aug_cfg={"scale": (0.2, 0.5)}) == (0, True)
    assert hits(seed=1) == (0, False)  # which draws the weights
    assert hits(precision="amp_bf16") == (0, False)
    assert hits(force_quick_gelu=True) == (0, False)
    assert hits(image_mean=[0.1])[0] == 0
    assert hits(force_image_size=[8])[0] == 0


def test_a_part_that_varies_is_not_cached(runs, tmp_path):
    runs.options |= {"views": 1, "lock_image": True}
    assert "dropout" in summary_of(runs, force_patch_dropout=0.5)["image"]
    dropping = tiny_model(tmp_path / "timm", timm_tower("vit_base_patch16_224", "token") | {"timm_drop_path": 0.3})
    assert "dropout" in summary_of(runs, model=dropping, lock_image_unlocked_groups=2)["image"]
    assert "dropout" in summary_of(runs, **tiny_encoders(tmp_path, dropout=0.1), lock_text=True)["text"]

    resnet = runs.options | {"model": tiny_model(tmp_path / "resnet", TINY_RESNET)}
    parts = assembled(resnet, CPU)[1]
    assert "--lock-image-freeze-bn-stats" in parts.summary["image cache"]
    assert parts.built.model.visual.bn1.num_batches_tracked == 0
    assert cold_and_warm(resnet | {"lock_image_freeze_bn_stats": True})[1] == {"image/keys": 0}


def test_the_summary_gives_the_size_and_suggests_views_where_they_pay(runs, tmp_path):
    lines = summary_of(runs, **PARTLY_FROZEN)
    # 17 tokens of width 32, and an embedding of width 16, in float32.
    assert lines["image"] == "outputs of the first 1 block(s), 2.2 kB each: about 34.8 kB"
    assert lines["text"] == "outputs of the locked text tower, 64 bytes each: about 1 kB"
    assert lines["feature"].startswith(f"about 35.8 kB on disk in {tmp_path / 'cache'}")
    assert ", whose limit is " in lines["feature"]
    assert "With --views 1" in summary_of(runs, lock_image=True)["image"]
    once = summary_of(runs, lock_image=True, lock_text=True, max_steps=2)
    assert once == dict.fromkeys(["image", "text"], "off: too few inputs repeat in 1 epoch(s)")
    assert "feature" in summary_of(runs, lock_text=True, max_steps=2, cache_features=True)
    assert "ramp" in summary_of(runs, lock_image=True, views=1, aug_ramp_start=1)["image"]


def test_views_are_fixed_on_resume_and_refused_where_nothing_is_augmented(runs, tmp_path):
    runs.train(stop_after_step=1, views=2)
    with pytest.raises(InputError, match="--views was 2, and is now 3"):
        runs.train(views=3)
    with pytest.raises(InputError, match="--views does not apply to --recipe clipself"):
        runs.train("regions", recipe="clipself", views=2)


def test_a_views_seed_gives_that_view():
    record = Record("key", "shard", b"picture", {})
    assert [view_of(view_seed(record, view), 5) for view in range(5)] == list(range(5))
    assert Counter(view_of(seed, 4) for seed in range(4000)) == pytest.approx(dict.fromkeys(range(4), 1000), rel=0.1)


def train_with_one_cold_rank(cases, lost):
    with join_world("cpu", None, own_gpu_only=True) as world:
        for options in cases:
            clipmill.train(options | ({"feature_cache": lost} if world.rank else {}))


@pytest.mark.slow
def test_ranks_need_not_agree_on_their_hits(runs, tmp_path):
    runs.options |= PARTLY_FROZEN | {"model": tiny_model(tmp_path / "deep", TINY_VIT | {"layers": 3}, TINY_TEXT)}
    runs.options |= {"accum_freq": 2, "kept_graphs": 1}
    runs.train("plain", cache_features=False)
    (tmp_path / "file").touch()
    layouts = {"ddp": {}, "fsdp": {"fsdp": True, "cache_features": True}}
    on_ranks(2, train_with_one_cold_rank, [runs.options | {"name": n} | layouts[n] for n in layouts], tmp_path / "file")
    for name in layouts:
        assert_same_losses(runs, name, "plain")
    assert len(list((tmp_path / "cache").glob("*/[!.]*"))) == 4
