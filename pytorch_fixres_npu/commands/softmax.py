"""The files that extraction writes, and their score. Needs no framework."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.cli.flags import parse_flags
from common.errors import UsageError, run_for_exit_status
from common.settings import setting
from pytorch_fixres_npu.config import ORIGINAL_NAMES, architecture_of


@dataclass(frozen=True)
class Options:
    save_path: Path = setting(Path(), "folder that main_extract.py wrote", "files")
    architecture: str = setting(
        "ResNet50",
        "architecture that the softmax file is named after",
        "files",
        metavar="NAME",
        aliases=("model",),
    )
    version: str = setting(
        "v1", "transform that the softmax file was extracted with", "files", choices=("v1", "v2")
    )


def name_files(folder: Path, architecture: str, version: str) -> dict[str, Path]:
    """Return the paths of the labels, the embedding and the softmax, as the reference has them."""
    architecture = ORIGINAL_NAMES.get(architecture_of(architecture), architecture)
    ending = ".npy" if version == "v1" else f"_{version}.npy"
    return {
        "labels": folder / "labels.npy",
        "embedding": folder / f"{architecture}_embedding{ending}",
        "softmax": folder / f"{architecture}_softmax{ending}",
    }


def read(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.load(path, allow_pickle=False))
    except (EOFError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not an array of numbers"
        raise UsageError(f"cannot read {path}: {cause}. main_extract.py writes it.") from error


def _print_accuracy(argv: Sequence[str]) -> None:
    """Read the labels and the softmax outputs that the flags name, and print their top-1."""
    usage = "python main_evaluate_softmax.py [flags]"
    about = "Score extracted softmax outputs."
    flags, words = parse_flags(Options, argv, usage, about, ["files"])
    if words:
        raise UsageError(f"unexpected argument {words[0]!r}. The folder goes after --save-path.")
    options = Options(**flags)
    paths = name_files(options.save_path, options.architecture, options.version)
    labels = read(paths["labels"]).ravel()
    softmax = read(paths["softmax"])
    if softmax.ndim != 2 or len(labels) == 0 or len(labels) != len(softmax):
        raise UsageError(
            f"{paths['softmax']} has the shape {list(softmax.shape)}, but there are "
            f"{len(labels)} labels. Extract both from the same data."
        )
    print(f"Top-1 Accuracy: {100 * (softmax.argmax(axis=1) == labels).mean():.1f}")


def main(argv: Sequence[str] | None = None) -> int:
    return run_for_exit_status(lambda: _print_accuracy(sys.argv[1:] if argv is None else argv))
