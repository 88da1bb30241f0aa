"""The reference's small scripts: its four examples, which call main.py, and its download.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers.
"""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from common.cli.flags import OVERRIDDEN_BY
from common.data import datasets
from common.errors import run_for_exit_status
from tensorflow_vnet import cli
from tensorflow_vnet.config import HIPPOCAMPUS


def translate_example(name: str, argv: Sequence[str]) -> list[str]:
    """Return an example's flags as main.py's. Any other flag is passed on."""
    parser = argparse.ArgumentParser(
        description="Runs main.py, and passes on any other flag.", allow_abbrev=False
    )
    trains = name.startswith("train")  # the names are those of examples/vnet_NAME.py
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--batch_size", required=not trains, default="1")
    parser.add_argument("--amp", action="store_true")
    if name != "predict":
        parser.add_argument("--gpus", required=True, help="the number of processes")
    if name == "benchmark":
        parser.add_argument("--mode", required=True, choices=("train", "predict"))
    if trains:
        parser.add_argument("--epochs", default="40")
        parser.add_argument("--base_lr", default="0.0001")
    parser.set_defaults(mode=None)
    given, others = parser.parse_known_args(argv)
    words = ["--exec_mode", given.mode or name]
    words += ["--data_dir", given.data_dir, "--model_dir", given.model_dir]
    words += ["--batch_size", given.batch_size]
    if given.amp:
        words.append("--amp")
    if name != "predict":
        if given.mode == "predict" and given.gpus != "1":
            parser.error("--mode predict runs on one GPU")
        words += ["--nproc", given.gpus, "--augment"]
    if trains:
        words += ["--train_epochs", given.epochs, "--base_lr", given.base_lr]
    if name == "train_and_evaluate":
        words += ["--train_split", "0.9", "--split_seed", "42"]
    if name == "benchmark":
        words.append("--benchmark")
    # Flags after this marker may repeat those before it, and then win.
    return [*words, OVERRIDDEN_BY, *others] if others else words


def run_example(name: str, argv: Sequence[str]) -> int:
    """Print and run the main.py command that an example stands for; return its exit status."""
    words = translate_example(name, argv)
    print(f"Command to be executed:\n{shlex.join(['python', 'main.py', *words])}", flush=True)
    return cli.main(words, "main.py")


def download(argv: Sequence[str]) -> int:
    """Run download_dataset.py's command line, and return its exit status."""
    parser = argparse.ArgumentParser(description="Downloads and unpacks Task04_Hippocampus.")
    parser.add_argument("--data_dir", "--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--dataset", choices=("hippocampus",), default="hippocampus")
    given = parser.parse_args(argv)
    return run_for_exit_status(lambda: print(datasets.download(HIPPOCAMPUS, given.data_dir)))
