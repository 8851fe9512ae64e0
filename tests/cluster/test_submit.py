"""What `clipmill submit` hands to SLURM, and what it refuses. SLURM's programs are stand-ins here."""

import json
import os
import sys

import pytest
from torch.distributed.elastic.utils.api import macros
from torch.distributed.run import get_args_parser

from clipmill.cli import main
from clipmill.cluster.submission import seconds_of, shipped_script
from tests.support.batch_scripts import launched_by, noting_python, program

AWKWARD = [
    "two words",
    'it\'s "quoted" \\',
    "$HOME $$ ${local_rank} $(touch run) `touch run`",
    "one\r\n#SBATCH --nodes=9\nthree",
    "{a,b}_{0..3} * & ; é\t",
    "",
]
TRAIN = ["train", "--train_data", "s3://pool/{000..009}.tar", "--logs", "out"]


@pytest.fixture
def script_of(capsys):
    def dry_run(*words):
        assert main(["submit", "--dry-run", *map(str, words)]) == 0
        return capsys.readouterr().out

    return dry_run


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_every_argument_reaches_the_ranks_as_typed(script_of, tmp_path, monkeypatch, launcher):
    monkeypatch.setattr(sys, "executable", str(noting_python(tmp_path)))
    words = [*TRAIN, *(word for text in AWKWARD for word in ("--description", text))]
    script = script_of("--nodes", 2, "--launcher", launcher, "--", *words)
    assert [line for line in script.splitlines() if line.startswith("#SBATCH --nodes")] == ["#SBATCH --nodes=2"]

    srun, task = launched_by(script, tmp_path)
    if launcher == "torchrun":
        torchrun = get_args_parser().parse_args(task[2:])
        assert (torchrun.nnodes, torchrun.nproc_per_node, torchrun.master_addr) == ("2", "4", "host1")
        task = ["-m", torchrun.training_script, *macros.substitute(torchrun.training_script_args, "0")]
    else:
        assert {"--ntasks=8", "--ntasks-per-node=4", "--cpus-per-task=16"} <= set(srun)
    assert task == ["-m", "clipmill", *words]
    assert not (tmp_path / "run").exists()


def test_sbatch_gets_the_options_and_not_another_jobs_ranks(tmp_path, monkeypatch, capsys):
    noting = f"import json, os, sys; json.dump([sys.argv[1:], [*os.environ]], open('{tmp_path}/call', 'w'))"
    program(tmp_path / "sbatch", f'"{sys.executable}" -c "{noting}" "$@"; echo "42;cluster"')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    options = ["--nodes=16", "--partition=a,b", "--account=my lab", "--time=8"]
    assert main(["submit", *options, "--sbatch=--qos=high_1", "--", *TRAIN]) == 0
    arguments, variables = json.loads((tmp_path / "call").read_text())
    assert set(arguments) == {"--parsable", *options, "--gpus-per-node=8", "--signal=B:USR1@120", "--qos=high_1"}
    assert "SLURM_CONF" in variables
    assert "SLURM_STEP_ID" not in variables
    assert capsys.readouterr().out == "42\n"


def test_an_edited_script_keeps_its_lines_and_its_gpus(script_of, tmp_path):
    edited = shipped_script("train").read_text().replace("set -euo", "#SBATCH --gres=gpu:4\nmodule load cuda\nset -euo")
    (tmp_path / "mine").write_text(edited)
    lines = script_of("--script", tmp_path / "mine", "--account", "a", "--", *TRAIN).splitlines()
    assert lines.index("#SBATCH --gres=gpu:4") < lines.index("#SBATCH --account=a") < lines.index("module load cuda")
    assert not any(line.startswith("#SBATCH --gpus") for line in lines)
    assert "#SBATCH --gpus" not in script_of("--gpus-per-node", 0, "--", *TRAIN)


def test_a_job_on_whole_nodes_asks_for_all_their_memory_unless_the_user_asks_otherwise(script_of, monkeypatch):
    def memory(*words):
        return [line for line in script_of(*words).splitlines() if line.startswith("#SBATCH --mem")]

    assert memory("--", *TRAIN) == ["#SBATCH --mem=0"]
    assert memory("--", "reshard", "-i", "a", "-o", "b") == ["#SBATCH --mem=0"]
    assert memory("--", "embed", "model", "--data", "a", "-o", "b") == ["#SBATCH --mem=0"]
    assert memory("--sbatch=--mem-per-gpu=9G", "--", *TRAIN) == ["#SBATCH --mem-per-gpu=9G"]
    assert memory("--sbatch=--mem-bind=local", "--", *TRAIN) == ["#SBATCH --mem=0", "#SBATCH --mem-bind=local"]
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "2G")
    assert memory("--", *TRAIN) == []


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "Give one of train, eval, reshard, embed"),
        (["--", "trian"], "Did you mean train?"),
        (TRAIN, "goes after --"),
        (["--", *TRAIN, "--warm-up", "3"], "Did you mean --warmup?"),
        (["--", *TRAIN, "--lr", "fast"], "'fast' is wrong"),
        (["--", "train"], "--train-data"),
        (["--", "eval", "model"], "--data"),
        (["--nodes", "2", "--", "reshard", "-i", "a", "-o", "b", "--merge"], "Leave out --part"),
        (["--nodes", "0", "--", *TRAIN], "greater than or equal to 1"),
        (["--time", "4h", "--", *TRAIN], "not a time limit"),
        (["--time", "5", "--warning-seconds", "300", "--", *TRAIN], "leaves nothing"),
        (["--account", "a\ntouch b", "--", *TRAIN], "not one option"),
        (["--sbatch", "qos", "--", *TRAIN], "not one option"),
        (["--script", "absent", "--", *TRAIN], "Cannot read the script"),
        (["--script", __file__, "--", *TRAIN], "must be a bash script"),
        (["--", *TRAIN], "sbatch is not on PATH"),
    ],
)
def test_mistakes_are_refused_before_anything_is_queued(cli, monkeypatch, tmp_path, words, expected):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert expected in cli("submit", *words, fails=2)


def test_time_limits_are_read_as_sbatchs_manual_defines_them():
    forms = {"2": 120, "2:03": 123, "1:02:03": 3723, "1-2": 93600, "1-2:03": 93780, "1-2:03:04": 93784, "0": None}
    assert {form: seconds_of(form) for form in forms} == forms


def test_doctor_takes_the_place_of_train_and_is_not_requeued(script_of, cli, tmp_path):
    commands = "\n".join(line for line in script_of("--", "doctor").splitlines() if not line.startswith("#"))
    assert commands.count("clipmill doctor") == 2  # one for each launcher
    assert "clipmill train" not in commands
    assert "export CLIPMILL_MAX_FAILURES=0" in commands
    own = program(tmp_path / "own.sbatch", 'srun python my_training.py "$@"')
    assert "cannot take its place" in cli("submit", "--dry-run", "--script", own, "--", "doctor", fails=2)
