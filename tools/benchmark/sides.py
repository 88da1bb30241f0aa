"""The commands that `make benchmark` times. Ours are the ones that a user types."""

import subprocess
from functools import cache
from pathlib import Path

from tools.benchmark.turns import ROOT, Side

PEERS = "tools/peers"
# What `machine.keep_freed_memory` does in the apps. PyTorch's tuning guide gives like advice.
_TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
FIXRES, PADDLE = "pytorch_fixres_npu", "paddle_resnet"
EPL, VNET = "tensorflow_epl_resnet", "tensorflow_vnet"
_STEP_LINES = {
    FIXRES: r"^\[\d+, \d+\] loss",
    PADDLE: r"Iteration: \d+ .*train\.loss",
    EPL: r"^\[Iteration \d+",
    VNET: r"total_loss",
}
# ResNet-50 v1.5 under SGD with momentum, on random crops and flips.
_RESNET50 = {
    FIXRES: "--repeats 1 --jitter 0 --lr 0.004 --print-interval 1",
    PADDLE: "--lr 0.001 --print-interval 1",
    EPL: "--resnet-version torchvision --optimizer sgd --lr 0.001",
}


@cache
def python(folder: str) -> str:
    """Return the Python of an app or of the peers, which is installed on first use."""
    setup = ["env", "PYTHON=", "bash", str(ROOT / "common" / "setup.sh"), str(ROOT / folder)]
    return subprocess.check_output(setup, text=True).strip()


def ours(app: str, data: Path, flags: str, line: str | None = None) -> Side:
    fixed = ["--data", str(data), "--device", "cpu", "--out", "run"]
    command = ["bash", str(ROOT / app / "run.sh"), "train", *flags.split(), *fixed]
    variables = {
        "PYTHON": python(app),
        "REPRISE_CACHE": "cache",
    }  # an empty one, as at a first start
    return Side(command, line or _STEP_LINES[app], variables)


def resnet50(app: str, photos: Path, flags: str = "", batch: int = 16) -> Side:
    return ours(app, photos, f"{_RESNET50[app]} --batch-size {batch} {flags}")


def peer(script: str, *words: str | Path, line: str = "^step ") -> Side:
    command = [python(PEERS), "-m", f"tools.peers.{script}", *words]
    return Side(command, line, _TUNED_MALLOC)
