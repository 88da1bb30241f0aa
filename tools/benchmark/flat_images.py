"""The Dice of V-Net's `auto` on flat images, beside that of nnU-Net's `2d` in twice the time.

`auto` gets a fraction of its steps, so that its whole command takes a few minutes on two cores.
"""

from pathlib import Path
from typing import NamedTuple

from tools.benchmark import accuracy
from tools.benchmark.commands import VNET, build_peer, build_training
from tools.benchmark.programs import Command
from tools.benchmark.result import Result

_PEER_TIME_FACTOR = 2


class Setup(NamedTuple):
    """A comparison's data and settings. In a path, {} stands for the data's folder."""

    images: str
    masks: str
    split_flags: tuple[str, ...]  # ours
    held_out: str  # a pattern of the same cases' names, for nnU-Net
    steps: int  # ours
    peer_flags: str


MEMBRANES = Setup(
    images="{}/images",
    masks="{}/masks",
    split_flags=("--train-split", "0.8", "--shuffle-split", "false"),
    held_out="slice2[4-9]",
    steps=750,
    peer_flags="--patch 64 --batch-size 4",
)
TILES = Setup(
    images="{}",
    masks="{}-masks",
    split_flags=("--group-by", "{}-groups.csv:tile"),
    held_out="^val/",
    steps=2200,
    peer_flags="--patch 64 --batch-size 4 --window-step 1",
)


def compare(setup: Setup, data: Path) -> Result:
    """Train and score both programs. nnU-Net's steps alone get twice our whole command's time."""
    images = setup.images.format(data)
    masks = setup.masks.format(data)
    training = build_training(VNET, None, f"--recipe auto --epochs 1 --epoch-steps {setup.steps}")
    split_flags = [flag.format(data) for flag in setup.split_flags]
    words = [*training.words, "--images", images, "--masks", masks, *split_flags]

    def build_nnunet(seconds: int) -> Command:
        flags = ("--held-out", setup.held_out, "--seconds", str(seconds), *setup.peer_flags.split())
        return build_peer("nnunet_2d", images, masks, *flags, line_pattern=accuracy.NNUNET_RESULT)

    row = {
        "work": f"`{VNET}`, `auto` on `{data.name}`, {setup.steps} steps",
        "peer": "nnU-Net's `2d`, twice as long",
    }
    return accuracy.compare_dice(
        training._replace(words=words), build_nnunet, row, _PEER_TIME_FACTOR
    )
