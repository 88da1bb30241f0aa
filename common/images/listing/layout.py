"""Which folder of a data set holds which split."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from common.data.folders import entries, is_clutter, leads_up
from common.errors import UsageError

VAL_NAMES = ("val", "valid", "validation")
_BASIC_NAMES = {"train": ("train",), "val": VAL_NAMES}
_NAMES = {
    "train": ("train", "training", "trainset", "trainingset", "trainval", "trn"),
    "val": (*VAL_NAMES, "valset", "validset", "validationset", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "testset", "tst"),
}


def subfolders(folder: Path, skips: Callable[[str], bool] = is_clutter) -> list[str]:
    """Return the names of the folders in `folder`, without links that lead upwards."""
    found, here = (e for e in entries(folder, skips) if e.is_dir()), [os.path.realpath(folder)]
    return [e.name for e in found if not (e.is_symlink() and leads_up(Path(e), here))]


def split_named(name: str) -> str | None:
    """Return the split that a name such as Training, seg_test or val2017 stands for."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    splits = [split for split, names in _NAMES.items() if words & set(names)]
    return splits[0] if len(splits) == 1 else None


def split_folders(root: Path, has_tables: bool = False, is_basic: bool = False) -> dict[str, Path]:
    """Return the folders of those of train, val and test that `root` has."""
    names = subfolders(root)
    if is_basic:
        found = {s: [n for n in names if n.lower() in own] for s, own in _BASIC_NAMES.items()}
    else:
        found = _by_name(root, names, has_tables)
    for own in found.values():
        if len(own) > 1:
            raise UsageError(f"{root} has both {own[0]}/ and {own[1]}/. Keep one of them.")
    return {split: _unwrapped(root / own[0]) for split, own in found.items() if own}


def _by_name(root: Path, names: list[str], has_tables: bool) -> dict[str, list[str]]:
    found = {}
    for split, own in _NAMES.items():
        plain = [name for name in names if name.lower() in _BASIC_NAMES.get(split, ())]
        exact = plain or [name for name in names if name.lower() in own]
        loose = [name for name in names if split_named(name) == split]
        # Among train_images and train_masks, the former.
        pictures = [name for name in loose if re.search("ima?g", name, re.IGNORECASE)]
        found[split] = exact or pictures or loose
    chosen = [name for own in found.values() for name in own]
    # "train", "valid" and "test tube" are also classes, which hold images and have siblings.
    signs = [
        sum(map(bool, found.values())) > 1,
        any(map(is_split, chosen)),
        len(chosen) == len(names) or any(subfolders(root / name) for name in chosen),
    ]
    return found if has_tables or sum(signs) > 1 else {}


def scored_split(wanted: str, has_val: bool) -> str:
    """Return the split to evaluate on. Test stands in where there is nothing to validate on."""
    return "val" if has_val and wanted != "test" else "test"


def is_split(name: str) -> bool:
    return any(name.lower() in own for own in _NAMES.values())


def _unwrapped(folder: Path) -> Path:
    """Step into train/train/, which unpacking an archive leaves."""
    is_wrapped = [entry.name for entry in entries(folder)] == [folder.name]
    return folder / folder.name if is_wrapped and (folder / folder.name).is_dir() else folder
