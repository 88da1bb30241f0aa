"""The speed of FixRes on a GPU, from JPEG files of ImageNet's size, beside that of timm."""

import itertools
from contextlib import closing

from tools.benchmark.commands import FIXRES, build_peer, find_python
from tools.benchmark.programs import ROOT, Command, Program
from tools.benchmark.result import Result
from tools.benchmark.turns import summarise_ratios

_SPEED = r"^(both|model alone) +([\d.]+)"
_FLAGS = "benchmark --model resnet50 --batch-size 256 --device cuda --benchmark-steps 180"


def _measure(command: Command) -> dict[str, float]:
    """Return a program's images per second: "both" with its loader, and "model alone" without."""
    with closing(Program(command)) as program:
        # It is ended after those two lines, since timm's loader takes a minute to shut down.
        lines = itertools.islice(program.read_matches(), 2)
        return {line[1]: float(line[2]) for line in lines}


def compare_resnet50() -> Result:
    """Run both programs, one after the other, on the images that FixRes's benchmark generates."""
    words = ["bash", str(ROOT / FIXRES / "run.sh"), *_FLAGS.split()]
    commands = {
        FIXRES: Command(words, _SPEED, {"PYTHON": find_python(FIXRES)}),
        "timm": build_peer("timm_gpu", line_pattern=_SPEED),
    }
    speeds = {name: _measure(command) for name, command in commands.items()}
    ours = speeds[FIXRES]["both"]
    others = {
        "timm, compiled": speeds["timm"]["both"],
        "its model alone": speeds[FIXRES]["model alone"],
    }
    row = {"work": f"`{FIXRES}`, ResNet-50 on a GPU", "measure": "speed"}
    rows = [
        row | {"peer": peer} | summarise_ratios([ours], [speed]) for peer, speed in others.items()
    ]
    return Result(rows, commands, speeds)
