"""train/ and val/ with a folder for each class, read as the vendors' programs read them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from common.data import folders
from common.images.class_lists import sort_classes
from common.images.index.record import Description, Index, Row
from common.images.reading.decoding import EXTENSIONS

VAL_NAMES = ("val", "valid", "validation")


def walk_images(folder: Path, others: Counter[str] | None = None) -> Iterator[str]:
    """Yield the images below a folder, sorted. `others` counts the other files by their suffix."""
    # Given a list as `loops`, the walk passes over links to a folder above it.
    return folders.walk(
        folder, tuple(EXTENSIONS), Counter() if others is None else others, loops=[]
    )


def find_split_folders(root: Path) -> dict[str, str]:
    """Return the names of the training and validation folders that `root` has, by split."""
    split_folders = {}
    for entry in folders.list_entries(root):
        if entry.is_dir() and entry.name.lower() in ("train", *VAL_NAMES):
            split_folders["train" if entry.name.lower() == "train" else "val"] = entry.name
    return split_folders


def list_folders(root: Path, needed_splits: list[str]) -> Index | None:
    """Return an index of the `needed_splits` below `root`.

    Return None if a split's folder is absent, is empty, or has images outside class folders.
    """
    split_folders = find_split_folders(root)
    if not split_folders.keys() >= set(needed_splits):
        return None
    rows = []
    for split in needed_splits:
        folder = split_folders[split]
        files = list(walk_images(root / folder))
        if not files or any("/" not in file for file in files):
            return None
        rows += [Row(f"{folder}/{file}", (file.partition("/")[0],), split) for file in files]
    folder_with_classes = split_folders.get("train", split_folders.get("val", ""))
    class_folders = folders.list_entries(root / folder_with_classes)
    classes = sort_classes(entry.name for entry in class_folders if entry.is_dir())
    if all(name.isdecimal() for name in classes):  # sort by value: shorter numbers come first
        rows.sort(key=lambda row: (row.split, len(row.labels[0]), row.labels))
    description = Description(classes, empty_classes=classes, folders=split_folders)
    return Index(root, rows, description)
