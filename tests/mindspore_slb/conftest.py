import os
import subprocess
import sys

import pytest

from mindspore_slb import FOLDER
from mindspore_slb.distributed import framework
from tests.devices import DEVICE


def pytest_configure():
    framework.import_mindspore()  # before a test module imports it untuned


@pytest.fixture(scope="session", autouse=True)
def group():
    from mindspore_slb.config import Config
    from mindspore_slb.distributed import process_group

    return process_group.init(Config(device=DEVICE))


@pytest.fixture
def shell(tmp_path):
    """Runs one of the app's shell scripts in `tmp_path` and checks its exit status."""

    def run(script, *words, status=0):
        done = subprocess.run(
            ["bash", FOLDER / script, *map(str, words)],
            cwd=tmp_path,
            env=os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
