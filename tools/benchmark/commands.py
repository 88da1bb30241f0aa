"""The commands that `make benchmark` times: an app's as a user types it, and a peer's script.

A *peer* is a program that people would use instead of the app.
"""

import ast
import subprocess
from contextlib import closing
from functools import cache
from pathlib import Path

from common import machine
from tools.benchmark.programs import ROOT, Command, Program

PEERS = "tools/peers"
FIXRES = "pytorch_fixres_npu"
PADDLE = "paddle_resnet"
EPL = "tensorflow_epl_resnet"
VNET = "tensorflow_vnet"

# What `machine.keep_freed_memory` does in the apps. PyTorch's tuning guide gives like advice.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_STEP_PATTERNS = {
    FIXRES: r"^\[\d+, \d+\] loss",
    PADDLE: r"Iteration: \d+ .*train\.loss",
    EPL: r"^\[Iteration \d+",
    VNET: r"total_loss",
}
# ResNet-50 v1.5 under SGD with momentum, on random crops and flips.
_RESNET50_FLAGS = {
    FIXRES: "--repeats 1 --jitter 0 --lr 0.004 --print-interval 1",
    PADDLE: "--lr 0.001 --print-interval 1",
    EPL: "--resnet-version torchvision --optimizer sgd --lr 0.001",
}


@cache
def find_python(folder: str) -> str:
    """Return the Python of an app or of the peers, whose environment is installed on first use.

    If PYTHON is set, it is that one for all of them.
    """
    setup = ["bash", str(ROOT / "common" / "setup.sh"), str(ROOT / folder)]
    return subprocess.check_output(setup, text=True).strip()


@cache
def find_peer_versions() -> dict[str, str]:
    """Return the versions of the peers' packages, as they are installed."""
    packages = list(machine.read_pins(ROOT / PEERS / "requirements.txt"))
    program = f"from common import machine; print(machine.find_versions({packages}))"
    output = subprocess.check_output([find_python(PEERS), "-c", program], cwd=ROOT, text=True)
    return dict(ast.literal_eval(output))


def build_training(
    app: str, data: Path | None, flags: str, line_pattern: str | None = None, checkout: Path = ROOT
) -> Command:
    """Return the command that trains an app on the CPU.

    `line_pattern` matches the printed lines by which it is timed, by default one for each step.
    Another `checkout` of the project runs in this one's environment, so that only our code differs.
    """
    words = ["bash", str(checkout / app / "run.sh"), "train", *flags.split()]
    if data:
        words += ["--data", str(data)]
    words += ["--device", "cpu", "--out", "run"]
    variables = {
        "PYTHON": find_python(app),
        "PYTHONPATH": str(checkout),
        "REPRISE_CACHE": "cache",  # an empty one in the scratch folder, as at a first start
    }
    return Command(words, line_pattern or _STEP_PATTERNS[app], variables)


def build_resnet50(app: str, images: Path, flags: str = "", batch_size: int = 16) -> Command:
    """Return an app's training of ResNet-50, set up to do the same work in every app."""
    return build_training(app, images, f"{_RESNET50_FLAGS[app]} --batch-size {batch_size} {flags}")


def build_peer(script: str, *arguments: str | Path, line_pattern: str = "^step ") -> Command:
    """Return the command that runs a script of tools/peers."""
    words = [find_python(PEERS), "-m", f"tools.peers.{script}", *arguments]
    return Command(words, line_pattern, TUNED_MALLOC)


def list_precision_flags() -> list[str]:
    """Return the flags that make one of timm's scripts compute in bfloat16, if the CPU has it."""
    return ["--bfloat16"] if machine.cpu_has("avx512_bf16") else []


def download_backbone(images: Path) -> None:
    """Fetch the pretrained weights of timm's scripts, so that no timed run waits for them."""
    with closing(Program(build_peer("timm_resnet", "download", images))) as download:
        download.run_to_end()
