"""Which folder of a data set holds which split."""

import os
import re
from pathlib import Path

from common.data.folders import leads_up, list_entries
from common.errors import UsageError
from common.images.index.plain_folders import VAL_NAMES
from prepare_images.split_names import NAMES, split_called, split_mentioned_in

_PLAINEST_NAMES = {"train": ("train",), "val": VAL_NAMES, "test": ()}
_OF_IMAGES = re.compile("ima?g", re.IGNORECASE)


def list_subfolders(folder: Path) -> list[str]:
    """Return the names of the folders in `folder`, without links that lead upwards."""
    here = [os.path.realpath(folder)]
    subfolders = (entry for entry in list_entries(folder) if entry.is_dir())
    return [e.name for e in subfolders if not (e.is_symlink() and leads_up(Path(e), here))]


def _find_candidates(names: list[str], split: str) -> list[str]:
    """Return the folders that may hold a split. The plainer name wins over the longer one."""
    plain = [name for name in names if name.lower() in _PLAINEST_NAMES[split]]
    exact = [name for name in names if split_called(name) == split]
    loose = [name for name in names if split_mentioned_in(name) == split]
    of_images = list(filter(_OF_IMAGES.search, loose))  # train_images, beside train_masks
    return plain or exact or of_images or loose


def _are_splits(root: Path, names: list[str], candidates: dict[str, list[str]]) -> bool:
    """Tell splits from classes such as "train", "valid" and "test tube", by two of three signs."""
    chosen = [name for of_split in candidates.values() for name in of_split]
    several_splits = len(candidates) > 1
    exact_name = any(map(split_called, chosen))
    unlike_classes = len(chosen) == len(names) or any(list_subfolders(root / n) for n in chosen)
    return sum([several_splits, exact_name, unlike_classes]) >= 2


def _unwrap(root: Path, name: str) -> str:
    """Step into train/train/, which unpacking an archive leaves."""
    is_wrapped = [entry.name for entry in list_entries(root / name)] == [name]
    return f"{name}/{name}" if is_wrapped and (root / name / name).is_dir() else name


def find_split_folders(root: Path, *, has_tables: bool = False) -> dict[str, str]:
    """Return the folders, below `root`, of those of train, val and test that it has."""
    names = list_subfolders(root)
    candidates = {split: folders for split in NAMES if (folders := _find_candidates(names, split))}
    if not (has_tables or _are_splits(root, names, candidates)):
        return {}
    for folders in candidates.values():
        if len(folders) > 1:
            raise UsageError(f"{root} has both {folders[0]}/ and {folders[1]}/. Keep one of them.")
    return {split: _unwrap(root, folders[0]) for split, folders in candidates.items()}
