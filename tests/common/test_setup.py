import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from common import processes

SETUP = Path(__file__).resolve().parents[2] / "common" / "setup.sh"


def set_up(app, requirements, **variables):
    (app / "requirements.txt").write_text(requirements)
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHON", "REPRISE_VENVS")}
    env |= {"PIP_NO_INDEX": "1", **variables}
    return subprocess.run(["bash", SETUP, app], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("requirements", "remedy"),
    [("# size: 999999999 MB\n", "REPRISE_VENVS"), ("# platforms: Plan9-mips\n", "set PYTHON")],
)
def test_set_up_stops_before_it_installs(tmp_path, requirements, remedy):
    result = set_up(tmp_path, requirements)
    assert result.returncode == 2 and remedy in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_a_given_python_is_used_as_it_is(tmp_path):
    assert set_up(tmp_path, "absent==1\n", PYTHON=sys.executable).stdout == f"{sys.executable}\n"
    assert not (tmp_path / ".venv").exists()


def test_a_failed_install_is_finished_by_the_next_call(tmp_path):
    failed = set_up(tmp_path, "# size: 1 MB\n./absent.whl\n")
    assert failed.returncode == 2 and "run the command again" in failed.stderr
    assert "about 1 MB" in set_up(tmp_path, "# size: 1 MB\npip\n").stderr
    again = set_up(tmp_path, "# size: 1 MB\npip\n")
    assert (again.stdout, again.stderr) == (f"{tmp_path}/.venv/bin/python\n", "")


def test_slurm_supplies_the_cluster():
    flags = SimpleNamespace(nproc=8, nnodes=None, node_rank=None, master=None)
    slurm = {"SLURM_NNODES": "3", "SLURM_NODEID": "2", "SLURM_JOB_ID": "51234"}
    slurm["SLURM_JOB_NODELIST"] = "127.0.0.[1-2,7],other"
    assert processes.cluster(flags, slurm) == processes.Cluster(8, 3, 2, "127.0.0.1:21234")
    assert processes.cluster(flags, {}) == processes.Cluster(8, 1, 0, None)
