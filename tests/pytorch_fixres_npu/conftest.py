import pytest

from pytorch_fixres_npu import cli
from pytorch_fixres_npu.commands import softmax
from tests.devices import DEVICE


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command line in this process and in `tmp_path`; gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        first, *rest = line.split()
        if first == "main_evaluate_softmax.py":
            code = softmax.main(rest)
        else:
            code = cli.main(rest, first) if first.endswith(".py") else cli.main([first, *rest])
        out, err = capfd.readouterr()
        assert code == status, err + out
        return err + out

    return run


@pytest.fixture
def tiny(sample):
    """Flags for a training of a second."""
    network = f"--architecture ResNet8 --input-size 16 --device {DEVICE}"
    return f"--data {sample} {network} --batch 4 --epochs 2"
