"""Which folder of a data set holds which split."""

import os
import re
from pathlib import Path

from common.data.folders import leads_up, list_entries
from common.errors import UsageError
from common.images.index.plain_folders import VAL_NAMES
from prepare_images.split_names import NAMES, find_split_in_name, parse_split_name

_PLAINEST_NAMES = {"train": ("train",), "val": VAL_NAMES, "test": ()}
_MENTIONS_IMAGES = re.compile("ima?g", re.IGNORECASE)
_SIGNS_NEEDED = 2  # of the three that tell splits from classes


def list_subfolders(folder: Path) -> list[str]:
    """Return the names of the folders in `folder`, without links that lead upwards."""
    real_paths = [os.path.realpath(folder)]
    names = []
    for entry in list_entries(folder):
        if entry.is_dir() and not (entry.is_symlink() and leads_up(Path(entry), real_paths)):
            names.append(entry.name)
    return names


def _find_candidates(names: list[str], split: str) -> list[str]:
    """Return the folders that may hold a split. The plainer name wins over the longer one."""
    plain = [name for name in names if name.lower() in _PLAINEST_NAMES[split]]
    exact = [name for name in names if parse_split_name(name) == split]
    loose = [name for name in names if find_split_in_name(name) == split]
    with_images = list(filter(_MENTIONS_IMAGES.search, loose))  # train_images, beside train_masks
    return plain or exact or with_images or loose


def _are_splits(root: Path, names: list[str], candidates: dict[str, list[str]]) -> bool:
    """Whether the candidates are splits, and not classes such as "train" or "test tube".

    `names` are all folders in `root`, and `candidates` those whose names suggest a split, by split.
    """
    chosen = [name for folders in candidates.values() for name in folders]
    has_several_splits = len(candidates) > 1
    has_exact_name = any(map(parse_split_name, chosen))
    are_all_folders = len(chosen) == len(names)
    look_unlike_classes = are_all_folders or any(list_subfolders(root / name) for name in chosen)
    signs = [has_several_splits, has_exact_name, look_unlike_classes]
    return signs.count(True) >= _SIGNS_NEEDED


def _unwrap(root: Path, name: str) -> str:
    """Return NAME/NAME if the folder NAME holds only a folder of that name, and else NAME.

    Unpacking an archive often leaves such a train/train/.
    """
    is_wrapped = [entry.name for entry in list_entries(root / name)] == [name]
    return f"{name}/{name}" if is_wrapped and (root / name / name).is_dir() else name


def find_split_folders(root: Path, *, has_tables: bool = False) -> dict[str, str]:
    """Return the folders, below `root`, of those of train, val and test that it has.

    With `has_tables`, labels come from tables, and a folder is taken for a split by its name alone.
    """
    names = list_subfolders(root)
    candidates = {}
    for split in NAMES:
        if folders := _find_candidates(names, split):
            candidates[split] = folders
    if not (has_tables or _are_splits(root, names, candidates)):
        return {}
    for folders in candidates.values():
        if len(folders) > 1:
            raise UsageError(f"{root} has both {folders[0]}/ and {folders[1]}/. Keep one of them.")
    return {split: _unwrap(root, folders[0]) for split, folders in candidates.items()}
