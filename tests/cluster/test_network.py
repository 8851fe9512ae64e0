"""Two nodes, as network namespaces, whose host names resolve to loopback: `make test-cluster`."""

import ctypes
import os
import socket
import subprocess
from importlib import import_module

import pytest
import torch.distributed as dist

from clipmill.cluster.submission import shipped_script
from clipmill.distributed import join_world
from tests.support.batch_scripts import launched_by
from tests.support.processes import Job
from tests.support.runs import command

pytestmark = pytest.mark.netns

NETWORK, MOUNTS, HOST_NAME = 0x40000000, 0x20000, 0x4000000  # Linux's CLONE_NEW* flags


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Each one's namespace and hosts file. Only the interfaces link1 and link2 join them."""
    folder = tmp_path_factory.mktemp("nodes")
    names = {number: f"clipmill-{os.getpid()}-{number}" for number in (1, 2)}
    try:
        for number, name in names.items():
            ip(f"netns add {name}")
            ip(f"-n {name} link add decoy type veth peer name unused")
            ip(f"-n {name} address add 198.51.100.{number}/24 dev decoy")
            other = 3 - number
            (folder / name).write_text(f"127.0.0.1 localhost\n127.0.1.1 host{number}\n192.0.2.{other} host{other}\n")
        ip(f"-n {names[1]} link add link1 type veth peer name link2 netns {names[2]}")
        for number, name in names.items():
            ip(f"-n {name} address add 192.0.2.{number}/24 dev link{number}")
            for interface in ("lo", "decoy", "unused", f"link{number}"):
                ip(f"-n {name} link set {interface} up")
        yield {number: (name, folder / name) for number, name in names.items()}
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])


def move_to(nodes, number):
    name, hosts = nodes[number]
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{name}") as namespace:
        assert libc.setns(namespace.fileno(), NETWORK) == 0
    assert libc.unshare(MOUNTS | HOST_NAME) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    socket.sethostname(f"host{number}")
    os.environ.pop("GLOO_SOCKET_IFNAME", None)


def place_rank(nodes):
    number = 1 + int(os.environ["RANK"]) % 2
    move_to(nodes, number)
    os.environ["MASTER_ADDR"] = "host1"
    return number


def join(nodes, has_own_group):
    number = place_rank(nodes)
    if has_own_group:  # in place of NCCL, which finds its own way
        os.environ["GLOO_SOCKET_IFNAME"] = f"link{number}"
        dist.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
    with join_world("cpu") as world:
        interfaces = world.gather(os.environ.get("GLOO_SOCKET_IFNAME"))
    return interfaces, os.environ.get("GLOO_SOCKET_IFNAME")


@pytest.mark.parametrize("has_own_group", [False, True], ids=["our group", "the caller's group"])
def test_gloo_takes_the_interface_that_routes_to_the_other_node(nodes, has_own_group):
    job = Job(join, nodes, has_own_group, ranks=3)
    assert job.wait(60) == [0, 0, 0], job.stderr
    assert job.results() == [(["link1", "link2", "link1"], None)] * 3


def train_over(nodes, interface, words):
    place_rank(nodes)
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    command(words)


def test_the_users_interface_is_taken_and_named_when_it_leads_nowhere(nodes, runs):
    job = Job(train_over, nodes, "lo", runs.words(rank_timeout=3), ranks=2)
    assert job.wait(90) == [1, 1], job.stderr
    assert "with GLOO_SOCKET_IFNAME=lo. Set GLOO_SOCKET_IFNAME to" in job.stderr
    assert "Traceback" not in job.stderr


def start_node(nodes, number, module, words):
    move_to(nodes, number)
    os.environ["SLURM_NODEID"] = str(number - 1)
    import_module(module).main(words)


def test_the_scripts_torchrun_trains_on_nodes_whose_names_are_no_host_names(nodes, runs, tmp_path):
    _, (_, module, *words) = launched_by(shipped_script("train").read_text(), tmp_path, gpus=2)
    rank = tmp_path / "rank.py"
    rank.write_text(f"from tests.support.runs import main\nassert main({runs.words(save_every_steps=4)!r}) == 0\n")
    words = [*words[: words.index("-m")], "--start-method=fork", "--run-path", str(rank)]  # which spares the imports
    jobs = [Job(start_node, nodes, number, module, words) for number in nodes]
    try:
        assert [job.wait(90) for job in jobs] == [[0], [0]], [job.stderr for job in jobs]
    finally:
        jobs[1].kill()
    assert "over 4 rank(s)" in jobs[0].stderr
    assert runs.saved_steps() == [4, 8]
