import signal

import pytest

from paddle_resnet.config import Config
from paddle_resnet.distributed import devices
from tests.devices import DEVICE


def pytest_configure():
    devices.import_paddle(Config())  # before a test module imports it untuned
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command line in this process and in `tmp_path`; gives what it printed."""
    from paddle_resnet.cli import main

    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        words = line.split()
        is_reference = words[0] == "train.py"
        code = main(words[1:] if is_reference else words, reference=is_reference)
        printed = "".join(capfd.readouterr())
        assert code == status, printed
        return printed

    return run


@pytest.fixture
def tiny(sample):
    """Flags for a training of a second."""
    network = f"--model-arch-name ResNet8 --image-shape 3,16,16 --device {DEVICE}"
    return f"--data {sample} {network} --batch-size 4 --epochs 2 --lr 0.01"
