"""How the sbatch scripts start their ranks, and how long they let them save."""

import os
import signal
from importlib import import_module

import pytest
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from clipmill.cluster.allocation import ranks_per_node
from clipmill.cluster.submission import shipped_script
from clipmill.cluster.supervisor import SlurmJob
from clipmill.errors import InputError
from tests.support.batch_scripts import launched_by
from tests.support.processes import Job


@pytest.fixture
def ranks_of(monkeypatch):
    """A job with these fields in squeue, on two nodes of eight GPUs."""
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")

    def count(fields):
        monkeypatch.setattr(SlurmJob, "field", lambda _, name: fields.get(name, ""))
        return ranks_per_node(SlurmJob("5"))

    return count


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tres-per-node": "gpu:4"}, 4),
        ({"tres-per-node": "gres:gpu"}, 1),
        ({"tres-per-node": "gres:gpu:a100"}, 1),
        ({"tres-per-node": "gres/gpu:2080:3"}, 3),
        ({"tres-per-node": "gres/gpumem:20,gres/gpu:a100_1g.5gb=2,gres/nvme:9"}, 2),
        ({"tres-per-job": "gres/gpu:6"}, 3),
        ({"tres-per-task": "cpu=8,gres/gpu=1", "NumTasks": "4"}, 2),
        ({}, 8),
    ],
)
def test_there_is_a_rank_for_each_gpu_that_was_asked_for(ranks_of, fields, expected):
    assert ranks_of(fields) == expected


def test_gpus_that_do_not_divide_among_the_nodes_are_refused(ranks_of):
    with pytest.raises(InputError, match="--gpus-per-node"):
        ranks_of({"tres-per-job": "gres/gpu:5"})


@pytest.mark.parametrize("command", ["eval", "embed"])
def test_the_other_scripts_launch_as_that_of_train_does(tmp_path, command):
    _, task = launched_by(shipped_script("train").read_text(), tmp_path)
    assert launched_by(shipped_script(command).read_text(), tmp_path)[1] == [*task[:-1], command]


def run_impatient_torchrun(module, words):
    """torch 2.9 has a fixed 30 s in this place."""

    def shut_down(agent, death_sig=signal.SIGTERM, **_):
        agent._pcontext.close(death_sig, 0.1)

    def watch(agent, workers, watch=LocalElasticAgent._monitor_workers):
        print("watching", flush=True)  # a signal that comes sooner is not passed on
        return watch(agent, workers)

    LocalElasticAgent._shutdown, LocalElasticAgent._monitor_workers = shut_down, watch
    import_module(module).main(words)


def test_a_slow_save_after_sigterm_is_not_killed_by_torchrun(tmp_path):
    _, (_, module, *_) = launched_by(shipped_script("train").read_text(), tmp_path)
    rank = 'trap "sleep 1; echo saved; exit" TERM; echo ready; while :; do sleep 0.1; done'
    job = Job(
        run_impatient_torchrun, module, ["--standalone", "--local-addr=127.0.0.1", "--no-python", "sh", "-c", rank]
    )
    job.wait_until(lambda: {"ready", "watching"} <= set(job.stdout.split()))
    os.kill(job.processes[0].pid, signal.SIGTERM)
    job.wait()
    assert "saved" in job.stdout, job.stderr


def test_an_interface_that_does_not_exist_is_refused_with_those_that_do(runs):
    job = runs.start(ranks=2, before=misname_the_interface)
    assert job.wait() == [2, 2]
    assert "GLOO_SOCKET_IFNAME is absent0, but the network interfaces of" in job.stderr


def misname_the_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
