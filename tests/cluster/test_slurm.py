"""Jobs on a real two-node SLURM: `make test-cluster`."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from clipmill.cli import main
from clipmill.cluster.submission import shipped_script
from clipmill.options.yaml_files import read_options
from tests.support.batch_scripts import PYTHON, program
from tests.support.samples import pair_shards

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

ENDLESS = {"max_steps": 10**6}
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


def slurm(*words):
    return subprocess.check_output(list(map(str, words)), text=True).strip()


class SlurmJob:
    def __init__(self, number):
        self.id = number

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", slurm("scontrol", "show", "job", self.id))[1]

    @property
    def log(self):
        path = Path(f"slurm-{self.id}.out")
        return path.read_text() if path.exists() else ""

    def wait_until(self, condition):
        deadline = time.monotonic() + 280
        while True:
            state = self["JobState"]
            if condition():
                return
            assert time.monotonic() < deadline, f"{state}:\n{self.log}"
            assert state not in ENDED, f"{state}:\n{self.log}"
            if state == "PENDING" and self["Reason"] == "BeginTime":  # spare the test a requeued job's pause
                subprocess.run(["scontrol", "update", f"JobId={self.id}", "StartTime=now"], capture_output=True)
            time.sleep(0.2)

    def wait_for(self, text, times=1):
        self.wait_until(lambda: self.log.count(text) >= times)

    def assert_ends(self, state, restarts):
        self.wait_until(lambda: self["JobState"] in ENDED)
        assert (self["JobState"], int(self["Restarts"])) == (state, restarts), self.log


@pytest.fixture
def submit(tmp_path, monkeypatch, capsys):
    """Submits from a folder of its own, with a PATH whose `python`, `torchrun` and `clipmill` are not ours."""
    (tmp_path / "bin").mkdir()
    for name in ("python", "python3", "torchrun", "clipmill"):
        (tmp_path / "bin" / name).symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.chdir(tmp_path)

    def send(words, *options):
        capsys.readouterr()
        assert main(list(map(str, ["submit", "--nodes", 2, "--gpus-per-node", 0, *options, "--", *words]))) == 0
        return SlurmJob(int(capsys.readouterr().out))

    yield send
    slurm("scancel", "--me")


@pytest.mark.minio
def test_a_warned_job_in_a_bucket_requeues_and_ends_with_the_unbroken_runs_weights(submit, runs, shards, bucket):
    options = {"max_steps": 150, "read_run": 2, "description": "it's $$ ${local_rank}\n{a,b}"}
    places = {"train_data": bucket.upload(shards, "pool"), "output_dir": bucket.url}
    job = submit(runs.words(**options, **places), "--time", "30", "--job-name", 'a "b" #c')
    job.wait_for("step 2/")
    slurm("scancel", "--batch", "--signal=USR1", job.id)
    job.assert_ends("COMPLETED", restarts=1)
    stopped = int(re.search(r"Stopped \(SLURM's time warning\) at step (\d+)", job.log)[1])
    assert re.findall(r"step (\d+)/150", job.log) == [str(step) for step in range(1, 151)]
    assert stopped < 150

    runs.finish("unbroken", ranks=2, **options)
    assert not (runs.output_dir / "run").exists()
    assert read_options(runs.download(bucket) / "config.yaml")["description"] == options["description"]
    runs.assert_same_bits("run", "unbroken")


def test_a_preempted_job_comes_back_and_a_cancelled_one_does_not(submit, runs):
    job = submit(runs.words(workers=1, **ENDLESS))
    job.wait_for("step 2/")
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    job.wait_for("has saved a checkpoint, and is requeued")
    [preempted] = runs.saved_steps()
    job.wait_for(f"step {preempted + 2}/")
    slurm("scancel", job.id)
    job.assert_ends("CANCELLED", restarts=1)
    assert runs.saved_steps() == [preempted, max(runs.series())]


def test_bare_srun_trains_and_a_crashing_job_is_requeued_a_limited_number_of_times(submit, runs, monkeypatch, tmp_path):
    # Rank 1 dies in the third step of each launch.
    (tmp_path / "crashing.py").write_text(
        "import itertools, os, sys\n"
        "from tests.support import runs, sabotage\n"
        "steps = itertools.count(1)\n"
        "sabotage.before_steps(lambda *_: next(steps) == 3 and os.environ['SLURM_PROCID'] == '1' and os._exit(9))\n"
        "runs.command(sys.argv[1:])\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    edited = shipped_script("train").read_text().replace("-m clipmill train", "crashing.py train")
    (tmp_path / "edited").write_text(edited)
    options = "--launcher=srun", "--max-failures=1", "--script=edited", "--sbatch=--comment=mine"
    job = submit(runs.words(save_every_steps=1), *options)
    job.assert_ends("FAILED", restarts=1)
    assert job.log.count("rank 1 (on host2) died") == 2
    assert job.log.count("step 1/") == 1
    assert "over 2 rank(s)" in job.log
    assert "Comment=mine clipmill-failures=1" in slurm("scontrol", "show", "job", job.id)


@pytest.mark.parametrize(
    ("options", "ranks", "megabytes"),
    [
        (["--gpus-per-node=4"], 4, 4000),
        (["--gres=gpu:2", "--mem=500"], 2, 500),
        (["--gpus=6"], 3, 4000),
        (["--gpus-per-task=1", "--ntasks-per-node=2"], 2, 4000),
    ],
)
def test_sbatch_alone_gets_the_ranks_that_were_asked_for_and_the_nodes_memory(
    submit, tmp_path, options, ranks, megabytes
):
    # In place of torchrun, each node says how many ranks it would start and which GPUs they would see.
    noting = 'echo "$4 with $CUDA_VISIBLE_DEVICES"'
    python = program(tmp_path / "noting", f'[[ $2 == clipmill.cluster.torchrun ]] || exec "{PYTHON}" "$@"; {noting}')
    words = ["sbatch", "--parsable", "--nodes=2", f"--export=ALL,CLIPMILL_PYTHON={python}", *options]
    job = SlurmJob(slurm(*words, shipped_script("train")))
    job.assert_ends("COMPLETED", restarts=0)
    nodes = re.findall(r"--nproc-per-node=(\d+) with (\S+)", job.log)
    assert [int(count) for count, _ in nodes] == [ranks, ranks], job.log
    assert all(len(gpus.split(",")) >= ranks for _, gpus in nodes), job.log
    assert f"mem={2 * megabytes}M" in job["TRES"]


def test_wrong_input_is_not_tried_again(submit, runs, tmp_path):
    job = submit(runs.words(train_data=tmp_path / "absent"), "--sbatch=--mem-per-cpu=10")
    job.assert_ends("FAILED", restarts=0)
    assert job["ExitCode"] == "2:0"
    assert "absent" in job.log


def test_two_nodes_reshard_as_one_process_does(submit, shards, tmp_path, cli):
    words = ["reshard", "-i", shards, "--shard-size", 10, "--shuffle", "-j", 1]
    submit([*words, "-o", "on two"]).assert_ends("COMPLETED", restarts=0)
    cli(*words, "-o", "alone")
    ours, theirs = ({p.name: p.read_bytes() for p in (tmp_path / name).glob("*.tar")} for name in ("on two", "alone"))
    assert len(ours) == 10
    assert ours == theirs
    assert (tmp_path / "on two" / "meta.json").is_file()


def test_two_nodes_embed_as_one_process_does(submit, runs, tmp_path, cli):
    shards = pair_shards(tmp_path / "pool", 300)
    words = ["embed", runs.train().folder, "--data", shards, "--workers", 0, "--device", "cpu"]
    submit([*words, "-o", "on two"]).assert_ends("COMPLETED", restarts=0)
    cli(*words, "-o", "alone")
    ours, theirs = ({p.name: p.read_bytes() for p in (tmp_path / n).glob("*.parquet")} for n in ("on two", "alone"))
    assert len(ours) == 2
    assert ours == theirs


def test_two_nodes_evaluate_as_one_process_does(submit, runs, classes, cli):
    words = ["eval", runs.train().folder, "--data", classes, "--json", "--workers", 0, "--device", "cpu"]
    job = submit(words, "--launcher=srun")
    job.assert_ends("COMPLETED", restarts=0)
    assert [json.loads(line) for line in job.log.splitlines() if line.startswith("{")] == cli(*words)


def test_doctor_reports_on_two_nodes_and_a_failure_is_not_requeued(submit, runs, tmp_path):
    job = submit(["doctor", *runs.words(val_data=tmp_path / "absent")[1:]])
    job.assert_ends("FAILED", restarts=0)
    assert re.findall(r"(?m)^failed +(\w+)", job.log) == ["data"]
    assert re.search(r"(?m)^ok +collectives +2 rank", job.log)
    assert re.search(r"(?m)^ok +update", job.log)
