import shlex

import pytest

from tensorflow_vnet import cli
from tensorflow_vnet.dataloading import sample
from tensorflow_vnet.distributed import device
from tests.devices import DEVICE

device.load()  # before a test module imports TensorFlow
device.select_device(DEVICE, 0, 1)

TINY = (
    "--input-shape 16 16 16 --downscale-blocks 1 1 --upscale-blocks 1 --base-width 4 "
    f"--device {DEVICE} --optimizer adamw --base-lr 0.02 --bn-decay 0.7 --loss dice_ce"
)


@pytest.fixture(scope="session")
def tiny():
    """Flags for a network that learns the sample in seconds."""
    return TINY


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("task")
    sample.write(root, cases=14, tests=3, largest=(14, 16, 12))
    return root


@pytest.fixture(scope="session")
def trained(task_folder, tmp_path_factory):
    """A finished run. Tests only read it."""
    out = tmp_path_factory.mktemp("trained")
    line = f"train --data {task_folder} --out {out} --train-split 0.75 --mirror {TINY}"
    line += " --epochs 25 --eval-interval 25 --schedule cosine"
    assert cli.main(line.split()) == 0
    return out


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command line in this process and in `tmp_path`; gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        first, *rest = shlex.split(line)
        code = cli.main(rest, first) if first.endswith(".py") else cli.main([first, *rest])
        out, err = capfd.readouterr()
        assert code == status, err + out
        return err + out

    return run
