"""Every command as a Python function."""

import inspect
import subprocess
import sys

import pytest

import clipmill
from clipmill import InputError
from clipmill.cli import COMMANDS
from tests.support.samples import caption, picture


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_a_typed_function_that_describes_its_arguments(command):
    function = getattr(clipmill, command)
    signature = inspect.signature(function)
    assert command in dir(clipmill)
    assert signature.return_annotation is not signature.empty
    assert [name for name, each in signature.parameters.items() if each.annotation is each.empty] == []
    assert [name for name in signature.parameters if f"{name}: " not in function.__doc__] == []


def test_a_subpackage_does_not_hide_the_function_of_its_name_and_neither_loads_torch():
    program = (
        "import sys, clipmill, clipmill.scores; from clipmill import export, report; "
        "print(export.__module__, report.__module__, clipmill.train.__module__, 'torch' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["clipmill.api.export", "clipmill.api.report", "clipmill.api.train", "False"]


def test_data_in_memory_is_inspected_packed_indexed_and_resharded(tmp_path):
    pairs = [(picture(number), caption(number)) for number in range(10)] + [(b"\xff\xd8 cut off", "damaged")]
    inspected = clipmill.inspect(pairs, workers=0)
    assert (inspected.samples, inspected.decoded) == (11, 10)
    packed = clipmill.pack(pairs, tmp_path / "shards", shard_size=4, workers=0)
    assert packed == clipmill.PackResult(tmp_path / "shards", samples=10, shards=3, rejected=1)
    assert clipmill.index(packed.folder) == clipmill.IndexResult(samples=10, shards=3)
    resharded = clipmill.reshard(packed.folder, tmp_path / "larger", shard_size=5, workers=0)
    assert resharded == clipmill.ReshardResult(samples=10, shards=2, missing_uids=0, finished=True)


def test_the_functions_on_a_run_give_what_the_commands_print(runs, cli, classes, tmp_path):
    run = runs.train(max_steps=2, warmup=1).folder
    loaded = clipmill.load(run)
    [printed] = cli("eval", run, "--data", classes, "--workers", 0, "--json")
    assert clipmill.eval(loaded, classes, workers=0).metrics == printed["metrics"]
    printed = cli("samples", run, "--step", 2, "--json")
    assert [sample.key for sample in clipmill.samples(run, 2)] == [line["key"] for line in printed]
    exported = clipmill.export(loaded, tmp_path / "export", format="open_clip")
    assert (exported.folder, exported.step) == (tmp_path / "export", 2)
    cli("report", run, "-o", tmp_path / "page.html")
    assert clipmill.report(run).html == (tmp_path / "page.html").read_text()


def test_submit_returns_the_script_of_a_dry_run(shards):
    job = clipmill.submit(["train", "--train-data", shards, "--max-steps", 5], nodes=3, dry_run=True)
    assert job.job_id is None
    assert "--nodes=3" in job.script


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: clipmill.pack("data", "out", shard_sise=3), "shard_sise is not an option. Did you mean shard_size"),
        (lambda: clipmill.pack("data", "out", shard_size=0), "shard-size"),
        (lambda: clipmill.export("run", "out", format="transformer"), "Did you mean transformers"),
        (lambda: clipmill.train(callbacks=[print]), "Did you mean callback"),
        (lambda: clipmill.train([1, 2]), "Give a YAML file"),
        (lambda: clipmill.doctor(max_stepz=1), "Did you mean max_steps"),
        (lambda: clipmill.load(None), "path"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
