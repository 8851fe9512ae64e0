import itertools
import re

import open_clip
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

import clipmill
from clipmill.errors import InputError
from clipmill.options.common import ModelOptions
from clipmill.run.load import open_model
from clipmill.run.step_samples import list_samples
from tests.support.naflex import SHAPES
from tests.support.processes import on_ranks
from tests.support.samples import picture

SIZE_OF = {30: 7, 15: 14, 8: 26}


def train(options):
    return clipmill.train(options).step


def steps_of(runs, name, steps):
    return [list_samples(runs.output_dir / name, step, {}) for step in steps]


def test_an_epoch_sees_each_sample_once_and_is_counted_so(runs, mixed):
    result = runs.train(max_steps=None, epochs=1, val_data=mixed, val_num_samples=10, workers=1)
    steps = steps_of(runs, "run", range(1, result.step + 1))
    keys = [entry["key"] for step in steps for entry in step]
    assert [len(step) for step in steps] == [SIZE_OF[step[0]["seq_len"]] for step in steps]
    assert len({len(step) for step in steps}) > 1
    assert 100 - 26 < len(set(keys)) == len(keys)
    assert list(runs.series(key="samples_seen").values()) == list(itertools.accumulate(map(len, steps)))
    assert runs.latest()["samples_seen"] == len(keys)


def test_a_resumed_run_has_the_same_bits(runs):
    options = {"max_steps": 4, "naflex_patch_sizes": [4, 6], "unfreeze_blocks": 1, "accum_freq": 2, "kept_graphs": 1}
    runs.train("whole", **options)
    runs.train(stop_after_step=2, **options)
    with pytest.raises(InputError, match="--naflex-seq-lens was"):
        runs.train(naflex_seq_lens=[9, 15, 30], **options)
    runs.train(**options)
    runs.assert_same_bits("whole", "run")


@pytest.mark.slow
def test_a_run_resumes_on_other_ranks(runs):
    options = runs.options | {"max_steps": 6, "eps": 1e-4}
    clipmill.train(options | {"name": "whole"})
    clipmill.train(options | {"name": "run", "stop_after_step": 2})
    on_ranks(3, train, options | {"name": "run", "stop_after_step": 4})
    on_ranks(2, train, options | {"name": "run", "accum_freq": 2})
    assert runs.series(key="samples_seen") == runs.series("whole", "samples_seen")
    assert runs.series() == pytest.approx(runs.series("whole"), rel=1e-5)
    torch.testing.assert_close(runs.latest()["state_dict"], runs.latest("whole")["state_dict"], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_phases_and_continued_runs_go_on_with_unseen_samples(runs, mixed):
    phases = [{"max_steps": 1, "naflex_seq_lens": [8]}, {"max_steps": 2, "global_batch_size": 4}]
    runs.train(max_steps=None, phases=phases)
    child = {"continue_from": runs.output_dir / "run", "output_dir": runs.output_dir, "name": "child", "device": "cpu"}
    clipmill.train(child | {"max_steps": 5, "naflex_seq_lens": [20, 40], "seed": 1})
    steps = steps_of(runs, "run", [1, 2, 3]) + steps_of(runs, "child", [4, 5])
    keys = [entry["key"] for step in steps for entry in step]
    assert {step[0]["seq_len"] for step in steps[3:]} <= {20, 40}
    assert len(set(keys)) == len(keys) == runs.latest("child")["samples_seen"]


def test_a_dry_run_gives_each_lengths_batch_and_counts_the_memory_of_the_largest(runs, cli):
    def plan(*lengths):
        options = {"naflex_seq_lens": None, "global_batch_size": 64, "batch_size": 64, "max_steps": None, "epochs": 1}
        words = runs.words(**options, naflex_num_train_image_tokens=64 * 32 * 100)
        [found] = cli(*words, "--naflex-seq-lens", *lengths, "--dry-run", "--json")
        return found

    one, two = plan(32), plan(4, 32)
    assert two["naflex_batch_sizes"] == {"4": 512, "32": 64}
    assert two["estimated_memory_gib"] > one["estimated_memory_gib"]
    assert one["total_steps"] == 100


@pytest.mark.parametrize("library", ["open_clip", pytest.param("transformers", marks=pytest.mark.slow)])
def test_export_load_and_embed_give_the_librarys_embeddings(runs, siglip2, tmp_path, library):
    images = [picture(number, shape) for number, shape in enumerate(SHAPES)]
    for number, image in enumerate(images):
        (tmp_path / "images").mkdir(exist_ok=True)
        image.save(tmp_path / "images" / f"{number}.png")
    own = {"model": siglip2, "use_naflex": False} if library == "transformers" else {"naflex_patch_sizes": [6, 4]}
    run = runs.train(max_steps=1, export="native", **own).folder
    [usage] = re.findall(r"```python\n(.*?)```", (run / "export" / "README.md").read_text(), re.DOTALL)
    expected = []
    for image in images:
        names = {"folder": str(run / "export"), "image": image, "images": [image], "texts": ["a dog"]}
        exec(usage, names)
        expected.append(names["outputs"].image_embeds if "outputs" in names else F.normalize(names["features"]))
        if len(expected) == 2:
            break
    expected = torch.cat(expected).detach()
    for place in (run, run / "export"):
        model, transform, _ = loaded = clipmill.load(place)
        torch.testing.assert_close(loaded.encode_images(images[:2]), expected)
        inputs = default_collate(list(map(transform, images[:2])))
        torch.testing.assert_close(model.encode_image(inputs, normalize=True), expected)
    clipmill.embed(run, tmp_path / "images", tmp_path / "store", workers=0)
    stored = pyarrow.parquet.read_table(next((tmp_path / "store").glob("*.parquet")))["image_embedding"].to_pylist()
    torch.testing.assert_close(torch.tensor(stored[:2]), expected)
    assert clipmill.search(tmp_path / "store", image=images[1], k=1, workers=0)[0].score == pytest.approx(1, abs=1e-5)


def test_weights_of_a_naflex_run_at_a_fixed_size_bring_a_warning(runs, naflex, capsys):
    run = runs.train(max_steps=1).folder
    for use_naflex in (True, False):
        open_model(ModelOptions(model=naflex, pretrained=str(run), use_naflex=use_naflex))
        assert ("Pass --use-naflex to match" in capsys.readouterr().err) != use_naflex


@pytest.mark.slow
def test_doctor_verifies_an_update(runs):
    checks = {check.name: check for check in clipmill.doctor(runs.options | {"naflex_loss_scale": "linear"}).checks}
    assert checks["update"].status == "ok"


def test_a_converted_vit_keeps_its_embeddings_of_square_images(model, tmp_path):
    torch.manual_seed(1)
    original, _, transform = open_clip.create_model_and_transforms(model)
    torch.save(original.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "images").mkdir()
    picture(0, (16, 16)).save(tmp_path / "images" / "0.png")
    options = {"pretrained": tmp_path / "weights.pt", "use_naflex": True, "naflex_seq_lens": [16], "workers": 0}
    clipmill.embed(model, tmp_path / "images", tmp_path / "store", **options)
    stored = pyarrow.parquet.read_table(next((tmp_path / "store").glob("*.parquet")))["image_embedding"].to_pylist()
    expected = original.encode_image(transform(picture(0, (16, 16)))[None], normalize=True)
    torch.testing.assert_close(torch.tensor(stored), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": 2}, "--views cannot be combined with NaFlex"),
        ({"distill_model": "ViT-B-32"}, "--distill-model cannot be combined with NaFlex"),
        ({"recipe": "caption"}, "does not apply to --recipe caption"),
        ({"stream": True}, "The lane order needs one batch size"),
        ({"force_image_size": 32}, "Use --naflex-seq-lens"),
        ({"use_naflex": False}, "--naflex-seq-lens needs a NaFlex model"),
        ({"model": "RN50"}, "can only convert"),
        ({"export": "sentence-transformers"}, "needs images of a fixed size"),
    ],
)
def test_what_cannot_take_patches_is_refused(runs, options, message):
    with pytest.raises(InputError, match=message):
        runs.train(**options)
