"""Parts and recipes from outside the package."""

import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import clipmill
from clipmill.config.layers import merge_layers
from clipmill.errors import InputError
from clipmill.options.import_paths import create
from clipmill.options.yaml_files import read_options, to_yaml
from tests.support import outside
from tests.support.samples import picture

OUTSIDE = outside.__name__


def test_every_part_plugs_in_from_one_file_and_is_imported_later_only_by_name(runs, tmp_path, cli):
    file = shutil.copy(outside.__file__, tmp_path / "parts.py")
    paths = {"encoder": f"{OUTSIDE}:convolutions", "decoder": f"{file}:GruDecoder", "tokenizer": f"{OUTSIDE}:Letters"}
    options = {key: str(value) for key, value in runs.options.items()} | paths | {"recipe": "caption", "max_steps": 3}
    options |= {"encoder_args": {"channels": [4, 6]}, "decoder_args": {"hidden": 5, "label": "007"}, "export": "native"}
    options |= {"train_data": f"python:{OUTSIDE}:Drawings", "train_data_args": {"count": 20}, "max_length": 5}
    options |= {"val_data": f"python:{OUTSIDE}:Drawings", "val_data_args": {"count": 3, "first": 50}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(options))
    run = runs.output_dir / "run"
    cli("train", "--config", tmp_path / "job.yaml", "--name", "unbroken", "--workers", 1, "--export", "none")
    cli("train", "--config", tmp_path / "job.yaml", "--name", "run", "--stop-after-step", 1)
    cli("train", "--config", run / "config.yaml")
    runs.assert_same_bits("run", "unbroken")

    moved = tmp_path / "moved.py"
    file.rename(moved)
    moved.write_text(moved.read_text() + f"\nopen({str(tmp_path / 'imported')!r}, 'w').close()\n")
    picture(0).save(tmp_path / "a.png")
    for words in (
        ["caption", run, tmp_path / "a.png"],
        ["caption", run / "export", tmp_path / "a.png"],
        ["samples", run, "--step", 1],
    ):
        assert "--allow-import" in cli(*words, fails=2)
    with pytest.raises(InputError, match="GruDecoder"):
        clipmill.load(run, allow_import=[paths["encoder"], paths["tokenizer"]])
    assert not (tmp_path / "imported").exists()

    model, _, tokenizer = clipmill.load(
        run / "export", allow_import=[paths["encoder"], paths["tokenizer"], f"{moved}:GruDecoder"]
    )
    assert (tmp_path / "imported").exists()
    assert (model.text_decoder.label, model.text_decoder.first.weight.shape) == ("007", (5, 6))
    assert len(tokenizer.inner.encode("a dog")) == 5
    assert len(cli("samples", run, "--step", 1, "--json", "--allow-import", f"{OUTSIDE}:Drawings")) == 12


@pytest.mark.parametrize("like", ["contrastive", "caption"])
def test_a_whole_recipe_plugs_in(runs, like):
    runs.train("plain", recipe=like, max_steps=1)
    runs.train(recipe=f"{OUTSIDE}:scaled", recipe_args={"factor": 3, "like": like}, recipe_like=like, max_steps=1)
    for key in ("loss", "grad_norm"):
        assert runs.series(key=key)[1] == pytest.approx(3 * runs.series("plain", key)[1], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"decoder": "ltsm"}, "Did you mean lstm"),
        ({"decoder_args": "layer=1"}, "no parameter layer. Did you mean layers"),
        ({"decoder_args": "layers=many"}, "--decoder-args layers: 'many' is wrong"),
        ({"decoder": "absent.module:Decoder"}, "no module absent.module"),
        ({"decoder": "absent.py:Decoder"}, "no file /.*absent.py"),
        ({"decoder": f"{OUTSIDE}:GRUDecoder"}, "Did you mean GruDecoder"),
        ({"decoder": f"{OUTSIDE}:GruDecoder"}, "hidden.*--decoder-args"),
        ({"decoder": f"{OUTSIDE}:GruDecoder", "decoder_args": "hidden=-1"}, r"RuntimeError.*outside.py, line \d+"),
        ({"decoder": f"{OUTSIDE}:PeekingDecoder", "decoder_args": "hidden=4"}, "must not look at later tokens"),
        ({"decoder": f"{OUTSIDE}:not_a_decoder"}, "must give a clipmill.extending.Decoder"),
        ({"tokenizer": "collections:OrderedDict"}, "lacks size, start, end"),
        ({"train_data": "python:collections:deque", "train_data_args": "iterable=[1]"}, r"Item 0 .* is \(int\)"),
        ({"recipe": f"{OUTSIDE}:with_a_loose_parameter"}, "would not be saved in checkpoints"),
        ({"recipe": "collections:OrderedDict"}, "not a clipmill.extending.Recipe"),
    ],
)
def test_a_wrong_part_is_explained(runs, options, reason):
    with pytest.raises(InputError, match=reason):
        runs.train(**{"recipe": "caption"} | options)


@given(st.integers(), st.floats(allow_nan=False), st.booleans(), st.text(), st.lists(st.integers(), max_size=3))
def test_parameters_keep_their_values_through_a_runs_file(tmp_path_factory, count, rate, switch, text, sizes):
    def take(rate: float, text: str, sizes: list[int], **untyped):
        return {"rate": rate, "text": text, "sizes": sizes, **untyped}

    given = {"count": count, "rate": rate, "switch": switch, "text": text, "sizes": sizes}
    config = merge_layers(("", {"decoder_args": given}))
    (path := tmp_path_factory.getbasetemp() / "config.yaml").write_text(to_yaml(config))
    stored = merge_layers(("", read_options(path))).decoder_args
    assert stored == config.decoder_args
    assert create(take, (), stored, "--decoder", "take") == given
