import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster import slurm as clusters
from tests.contract.conftest import driver, pytest_generate_tests  # noqa: F401
from tests.contract.driver import wait_until


@pytest.fixture(scope="session")
def cluster():
    missing = [name for name in clusters.PROGRAMS if not shutil.which(name)]
    if missing or os.geteuid():
        needs = "apt install slurmctld slurmd slurm-client munge iproute2"
        pytest.exit(f"The cluster tests need root, and: {needs}", returncode=2)
    scratch = tempfile.TemporaryDirectory(prefix="slurm-")  # a short path, for its sockets
    with scratch as home, clusters.running(Path(home)) as started:
        started.environment |= {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
        yield started


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.run("scancel", "--user", "root")
    wait_until(cluster.is_idle)
