import os
import subprocess
import sys

import pytest

from tensorflow_epl_resnet import FOLDER
from tensorflow_epl_resnet.distributed import devices


def pytest_configure():
    devices.import_tensorflow()  # before a test module imports it untuned


@pytest.fixture
def shell(tmp_path):
    """Runs one of the app's shell scripts in `tmp_path` and checks its exit status."""

    def run(script, *words, status=0, **variables):
        done = subprocess.run(
            ["bash", FOLDER / script, *map(str, words)],
            cwd=tmp_path,
            env=os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", **variables},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
