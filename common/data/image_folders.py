"""Listing a data set of one folder per class."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from common import watchdog
from common.data.images import EXTENSIONS, decode
from common.data.labels import NameIndex, read_labels
from common.errors import UsageError
from common.files import describe_others, entries, walk

VAL_NAMES = ("val", "valid", "validation")
_DEFAULT_VAL_FRACTION = 0.2


@dataclass(frozen=True)
class Split:
    root: Path
    files: list[str]  # relative to the root: text is a fifth of a Path's size
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.files)

    def path(self, index: int) -> Path:
        return self.root / self.files[index]

    def image(self, index: int) -> Image:
        return decode(self.path(index))

    def subset(self, keep: NDArray[np.bool_]) -> "Split":
        return Split(self.root, [self.files[i] for i in np.flatnonzero(keep)], self.labels[keep])

    def fingerprint(self, classes: Sequence[str]) -> str:
        """Hash the file names, labels and classes, but not the folder's location."""
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        digest.update(os.fsencode("\0".join([*classes, *self.files])))
        return digest.hexdigest()


@dataclass(frozen=True)
class ImageData:
    classes: list[str]
    train: Split
    val: Split
    notes: list[str] = field(default_factory=list)
    held_out: dict[str, Any] | None = None  # how one folder was divided, if it was
    skipped: int = 0  # unreadable files that were left out

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same about the data for a run to resume."""
        return {"train": len(self.train), "sha256": self.train.fingerprint(self.classes)}


def walk_images(folder: Path, others: Counter[str]) -> Iterator[str]:
    return walk(folder, tuple(EXTENSIONS), others)


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def _split_folder(root: Path, names: Sequence[str]) -> Path | None:
    found = [name for name in _subfolders(root) if name.lower() in names]
    if len(found) > 1:
        raise UsageError(f"{root} has both {found[0]}/ and {found[1]}/. Keep one of them.")
    return root / found[0] if found else None


def _by_folder(folder: Path, classes: list[str], others: Counter[str], notes: list[str]) -> Split:
    found = list(walk_images(folder, others))
    files = [file for file in found if "/" in file]
    if not files:
        flat = found and folder.name.lower() in VAL_NAMES
        remedy = ", or name their classes with --val-labels FILE" if flat else ""
        raise UsageError(
            f"{folder} has no images in class folders. Put each class's images in a folder "
            f"of its own{remedy}.{''.join(' ' + note for note in describe_others(others))}"
        )
    if len(found) > len(files):
        notes.append(f"Left out {len(found) - len(files)} images in {folder}: in no class folder")
    index = NameIndex(classes)
    label_of = {name: index.find(name) for name in _subfolders(folder)}
    labels = [label_of[file.partition("/")[0]] for file in files]
    if None in labels:
        name = files[labels.index(None)].partition("/")[0]
        raise UsageError(
            f"{folder / name} is not one of the {len(classes)} classes "
            f"({', '.join(classes[:3])}, ...). Rename or remove it, or check --classes."
        )
    return Split(folder, files, np.array(labels, dtype=np.int64))


def _hold_out(everything: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    held = np.zeros(len(everything), dtype=bool)
    for label in np.unique(everything.labels):
        members = np.flatnonzero(everything.labels == label)
        count = min(max(round(len(members) * fraction), 1), len(members) - 1)
        held[np.random.default_rng([seed, label]).permutation(members)[:count]] = True
    return everything.subset(~held), everything.subset(held)


@watchdog.busy()
def list_images(
    root: Path,
    *,
    classes: list[str] | None = None,
    val_labels: Path | None = None,
    val_fraction: float | None = None,
    seed: int = 0,
    training: bool = True,
    scoring: bool = True,
) -> ImageData:
    """List both splits. Without `training` or `scoring`, that split may be absent.

    Data with no validation folder is divided by `val_fraction`; if none is given, a fifth
    is held out for training, and all of it is scored otherwise.
    """
    if not root.is_dir():
        raise UsageError(f"--data {root} is not a folder. Give one with a folder for each class.")
    others: Counter[str] = Counter()
    notes: list[str] = []
    train_folder, val_folder = _split_folder(root, ["train"]), _split_folder(root, VAL_NAMES)
    if val_folder is None and val_labels:
        raise UsageError(f"--val-labels needs a folder val/ in {root}.")
    if val_folder and val_fraction is not None:
        raise UsageError(f"--val-fraction has no effect, since {val_folder} exists. Leave it out.")
    if val_folder and not train_folder and training:
        raise UsageError(f"{root} has {val_folder.name}/ but no train/. Add it, or use eval.")
    classes = classes or _subfolders(train_folder or val_folder or root)
    train = val = Split(root, [], np.zeros(0, dtype=np.int64))
    held_out = None
    if training or not val_folder:
        train = _by_folder(train_folder or root, classes, others, notes)
    if val_folder and val_labels:
        files = list(walk_images(val_folder, others))
        if not classes:
            raise UsageError(f"--val-labels needs a class list: add {root}/train, or --classes.")
        labels, unused = read_labels(val_labels, files, classes)
        val = Split(val_folder, files, np.array(labels, dtype=np.int64))
        if unused > 1:  # one is a header
            notes.append(f"{unused} lines of {val_labels} name no image in {val_folder}")
    elif val_folder:
        val = _by_folder(val_folder, classes, others, notes)
    elif (training and scoring) or val_fraction is not None:
        fraction = val_fraction or _DEFAULT_VAL_FRACTION
        train, val = _hold_out(train, fraction, seed)
        held_out = {"val_fraction": fraction, "seed": seed, "sha256": val.fingerprint(classes)}
        notes.append(f"No val/ folder: holding out {len(val)} images, the same share of each class")
    elif scoring:
        train, val = val, train
    if scoring and not len(val):
        raise UsageError(f"{root} has no validation images. Add val/, or more images to a class.")
    if training:
        _check_trainable(train, classes, notes)
    return ImageData(classes, train, val, notes + describe_others(others), held_out)


def was_divided(root: Path, classes: list[str], held_out: dict[str, Any]) -> bool:
    """Whether `root` holds the very images that were divided as `held_out` says."""
    how = {name: held_out[name] for name in ("val_fraction", "seed")}
    try:
        return list_images(root, classes=classes, training=False, **how).held_out == held_out
    except UsageError:
        return False


def _check_trainable(train: Split, classes: list[str], notes: list[str]) -> None:
    counts = np.bincount(train.labels, minlength=len(classes))
    if np.count_nonzero(counts) < 2:
        raise UsageError(
            f"{train.root} has images of one class only ({classes[int(counts.argmax())]}). "
            "Give --data the folder that holds two or more class folders."
        )
    if empty := [name for name, count in zip(classes, counts, strict=True) if not count]:
        notes.append(f"{len(empty)} classes have no training images, such as {empty[0]!r}")
