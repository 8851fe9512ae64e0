import subprocess
import sys

import open_clip_train.params
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.run import get_args_parser

from clipmill.cli import COMMANDS, build_parser, main
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.config.train_config import TrainConfig
from clipmill.options.yaml_files import read_options, shipped_config, to_yaml


@pytest.fixture
def printed(capsys):
    def options(*words):
        assert main(["train", "--print-config", *map(str, words)]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return options


@pytest.fixture
def refusal(capsys):
    def message(*words):
        assert main(list(map(str, words))) == 2
        output = capsys.readouterr()
        assert not output.out
        assert len(output.err.splitlines()) <= 3
        return output.err

    return message


def test_flags_override_the_file_even_with_a_default_value(tmp_path, printed):
    (tmp_path / "a.yaml").write_text("lr: 1e-5\nwd: 0.1\nmax-steps: 1.2e3\nsiglip: yes\nno_fast_towers: true\n")
    options = printed("--config", tmp_path / "a.yaml")
    assert [options[k] for k in ("lr", "wd", "max_steps", "siglip", "fast_towers")] == [1e-5, 0.1, 1200, True, False]
    options = printed("--config", tmp_path / "a.yaml", "--wd=0.2", "--epochs", 3, "--no_siglip", "--fast-towers")
    assert [options[k] for k in ("lr", "wd", "max_steps", "siglip", "fast_towers")] == [1e-5, 0.2, None, False, True]


def test_open_clips_spellings(printed, logged):
    words = ["--aug-cfg", "scale=(0.4, 1.0)", "use_timm=True", "--logs", "/out", "--local-loss", "--image_mean", "0.5"]
    options = printed(*words, "--report-to", "wandb,tensorboard", "--name", "a_b", "--dataset-type", "webdataset")
    assert (options["aug_cfg"]["scale"], options["aug_cfg"]["use_timm"]) == ([0.4, 1.0], True)
    assert options["output_dir"] == "/out"
    assert options["image_mean"] == [0.5] * 3
    assert options["name"] == "a_b"
    assert options["report_to"] == ["wandb", "tensorboard"]
    assert sum("--local-loss is not needed" in line for line in logged) == 1


@pytest.mark.parametrize(("model", "expected"), [("ViT-B-32", [0.98, 1e-6]), ("RN50", [0.999, 1e-8])])
def test_defaults_are_open_clips(printed, model, expected):
    ours, theirs = printed("--model", model, "--train-data", "x"), open_clip_train.params.parse_args(["--model", model])
    names = ["beta2", "eps", "lr", "beta1", "wd", "warmup", "epochs", "workers", "precision", "seed", "lr_scheduler"]
    assert [ours[name] for name in names] == [getattr(theirs, name) for name in names]
    assert [ours["beta2"], ours["eps"]] == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_torchrun_lets_our_flags_through(command):
    flags = [flag for flag in build_parser(command)._option_string_actions if flag not in ("--logs", "-h", "--help")]
    words = [command, *flags, *("--" + flag[2:].replace("-", "_") for flag in flags if flag.startswith("--"))]
    assert get_args_parser().parse_args(["-m", "clipmill", *words]).training_script_args == words


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["trian"], "Did you mean train?"),
        (["train", "--warm-up", "3"], "Did you mean --warmup?"),
        (["train", "--horovod"], "lacks Horovod"),
        (["train", "--dataset-type", "synthetic-audio"], "--dataset-type synthetic-audio is not supported"),
        (["train", "--lr", "fast"], "--lr: 'fast' is wrong"),
        (["train", "--lr", "nan"], "--lr: 'nan' is wrong"),
        (["train", "--batch-size", "0"], "greater than 0"),
        (["train", "--aug-cfg", "scal=(0.1,1)"], "Did you mean scale?"),
        (["train", "--aug-cfg", "scale=(0.4,", "1)"], "quoting"),
        (["train", "--name", "../elsewhere"], "--name"),
        (["train"], "Give --train-data"),
        (["train", "--train-data", "a::b", "--train-data-upsampling-factors", "1"], "give 2 number(s)"),
        (["train", "--train-data", "a", "--lr-scheduler", "const-cooldown"], "needs --epochs-cooldown"),
        (["train", "--world-size", "2"], "goes with --dry-run"),
        (["train", "--config", "/nowhere.yaml"], "Cannot read the options in /nowhere.yaml"),
        (["samples", "run"], "--step"),
    ],
)
def test_mistakes_get_a_short_message(refusal, words, expected):
    assert expected in refusal(*words)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("warmpu: 3", "Did you mean warmup?"),
        ("lr: 1\nwd: 0\nlr: 2", "line 3: lr is given twice"),
        ("max-steps: 1\nmax_steps: 2", "given twice"),
        ("lr: [1", "line 1"),
        ("lr:\N{NO-BREAK SPACE}1\nwd: 0", "without no-break spaces"),
        ("- lr", "option: value"),
        ("lr: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("format_version: 2", "newer clipmill"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_in_a_file_name_it(tmp_path, refusal, text, expected):
    (tmp_path / "bad.yaml").write_text(text)
    message = refusal("train", "--config", tmp_path / "bad.yaml")
    assert expected in message
    assert "bad.yaml" in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_editors_save_it(tmp_path, printed, encoding):
    (tmp_path / "a.yaml").write_bytes("name: 007\r\n\r\nwandb_notes: café\r\ntext_key: no\r\n".encode(encoding))
    options = printed("--config", tmp_path / "a.yaml")
    assert options["name"] == "007"
    assert options["wandb_notes"] == "café"
    assert options["text_key"] == "no"


@given(notes=st.text(), lr=st.floats(0, 1), steps=st.integers(1, 2**62))
def test_written_options_read_back_the_same(tmp_path_factory, notes, lr, steps):
    path = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    config = resolve(
        TrainConfig(train_data="d", wandb_notes=notes, lr=lr, max_steps=steps, aug_cfg=["color_jitter=0.4"])
    )
    path.write_text(to_yaml(config), encoding="utf-8")
    assert merge_layers(("file", read_options(path))).model_dump() == config.model_dump()


def test_the_default_name_follows_what_defines_the_run():
    def name(**options):
        return resolve(TrainConfig(model="ViT-B-32", train_data="/d", **options)).name

    assert name() == name(workers=9, stop_after_step=3, log_every_n_steps=1, precision="fp32", lr=5e-4)
    assert name(global_batch_size=8) == name(global_batch_size=8, batch_size=2)
    assert name() == name(resume=f"logs/{name()}/checkpoints/step_1.pt")
    assert len({name(), name(lr=1), name(seed=1), name(siglip=True), name(batch_size=2), name(resume="w.pt")}) == 6


@pytest.mark.parametrize("name", ["demo/train.yaml", "recipes/contrastive.yaml"])
def test_shipped_files_are_valid(name):
    assert merge_layers((name, read_options(shipped_config(name)))).lr == 1e-3


def test_help_does_not_import_torch():
    program = (
        "import sys; from clipmill.cli import COMMANDS, build_parser\n"
        "for command in COMMANDS: print(build_parser(command).format_help())\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert "--global-batch-size" in subprocess.check_output([sys.executable, "-c", program], text=True)
