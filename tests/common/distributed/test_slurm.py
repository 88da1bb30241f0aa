import socket
from types import SimpleNamespace

import pytest

from common.distributed import cluster, slurm
from common.distributed.cluster import Cluster, find_cluster
from common.errors import UsageError

FLAGS = SimpleNamespace(nproc=8, nnodes=None, node_rank=None, master=None, command=("run", "a b"))
JOB = {"SLURM_NNODES": "3", "SLURM_JOB_ID": "51234", "SLURM_JOB_NODELIST": "127.0.0.[1-2,7],other"}
STEP = {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "127.0.0.[2,7]", "SLURM_NODEID": "1"}


def test_slurm_supplies_the_cluster():
    found = find_cluster(FLAGS, JOB | {"SLURM_NODEID": "2"})
    assert found == Cluster(8, 3, 2, "127.0.0.1:21234")
    assert find_cluster(FLAGS, {}) == Cluster(8, 1, 0, None)


def test_a_smaller_step_has_its_own_master():
    assert find_cluster(FLAGS, JOB | STEP) == Cluster(8, 2, 1, "127.0.0.2:21234")


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"SLURM_NODEID": "0"},
        STEP | {"SLURM_PTY_PORT": "9"},
        STEP | {"SLURM_STEP_ID": "4294967290"},
    ],
)
def test_a_batch_script_or_a_shell_runs_on_its_own_node(more, monkeypatch):
    monkeypatch.setattr(slurm, "_has_terminal", lambda: True)
    assert find_cluster(FLAGS, JOB | more) == Cluster(8, 1, 0, None)


def test_a_step_that_a_shell_has_started_has_all_its_nodes(monkeypatch):
    monkeypatch.setattr(slurm, "_has_terminal", lambda: False)
    assert find_cluster(FLAGS, JOB | STEP | {"SLURM_PTY_PORT": "9"}).nnodes == 2


def test_several_tasks_on_a_node_are_refused_with_the_line_to_use():
    tasks = {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_CPUS_PER_TASK": "6", "SLURM_GPUS": "8"}
    with pytest.raises(UsageError) as refusal:
        find_cluster(FLAGS, JOB | STEP | tasks)
    assert str(refusal.value).splitlines()[-1] == (
        "srun --nodes 2 --ntasks 2 --ntasks-per-node 1 --cpus-per-task 24 --gpus-per-node 4 "
        "run 'a b' --nproc 4"
    )
    alone = SimpleNamespace(**vars(FLAGS) | {"nnodes": 1})
    assert find_cluster(alone, JOB | STEP | tasks) == Cluster(8, 1, 0, None)


def test_host_lists_keep_their_order_and_their_zeros():
    listed = {"SLURM_STEP_NODELIST": "gpu[09-10,03],x,r[1-2]n[7]"}
    assert slurm.list_hosts(listed) == ["gpu09", "gpu10", "gpu03", "x", "r1n7", "r2n7"]


def test_a_master_whose_name_is_loopback_offers_its_real_address(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", {"a": "127.0.1.1", "b": "192.0.2.2"}.get)
    monkeypatch.setattr(cluster, "find_route", {"192.0.2.2": ("192.0.2.1", "eth0")}.get)
    step = STEP | {"SLURM_STEP_NODELIST": "a,b", "SLURM_NODEID": "0"}
    assert find_cluster(FLAGS, JOB | step).master == "192.0.2.1:21234"
    by_hand = SimpleNamespace(nproc=1, nnodes=2, node_rank=0, master="a:29500")
    with pytest.raises(UsageError, match="no other machine can reach"):
        find_cluster(by_hand, {})
