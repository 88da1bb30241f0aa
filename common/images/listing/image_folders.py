"""Listing a data set of images, whose classes come from folders, tables or shards."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common import watchdog
from common.data.folders import describe_others
from common.errors import UsageError
from common.images.listing import given_splits, layout, shards, tables
from common.images.listing.lister import Lister
from common.images.splits import ImageData, Split


def _scored_folder(
    lister: Lister, split: str, classes: list[str], has_table: bool, holds_out: bool
) -> Path | None:
    """Return the folder to evaluate on: test/ if it is asked for, or if it can stand for val/."""
    val, test = lister.folders.get("val"), lister.folders.get("test")
    if split == "test" or not test:
        return test if split == "test" else val
    is_labelled = lister.has_class_folders(test, classes)
    if not (val or holds_out) and (is_labelled or has_table):
        return test
    use = "eval --split test scores it" if is_labelled else "predict takes it"
    lister.notes.append(f"{test.name}/ is not used here; {use}")
    return val


@watchdog.busy()
def list_images(
    root: Path,
    *,
    classes: list[str] | None = None,
    val_labels: Path | None = None,
    val_fraction: float | None = None,
    training: bool = True,
    train_labels: Path | None = None,
    split: str = "val",
    earlier: Sequence[str] = (),
    folder_rules: str = "full",
    label_column: str | None = None,
    first_index: int | None = None,
) -> ImageData:
    """List the images to train on, and those of `split` to evaluate on.

    Data that gives no such split comes as one training split. Without `training`, that split may
    be absent. `earlier` has the classes of the weights that a training continues from.
    """
    if not root.is_dir():
        raise UsageError(
            f"--data {root} is not a folder. Give one with a folder for each class, or the images' "
            "folder with their table as --train-labels."
        )
    files, needs_train = [train_labels, val_labels], training or split == "train"
    options = tables.Options(label_column, first_index, folder_rules != "full")
    holds_out = val_fraction is not None
    if packed := shards.find(root, options.is_literal):
        if any(files):
            raise UsageError(f"the shards in {root} hold their labels. Leave the label table out.")
        data = shards.read(root, packed, classes, needs_train, split, holds_out, options)
    else:
        lister = Lister(root, any(files), folder_rules == "basic", options)
        if not any(files):
            scored = layout.scored_split(split, "val" in lister.folders or holds_out)
            own = lister.own_table(scored) or (lister.own_table("val") if split != "test" else None)
            files = [lister.own_table("train"), own]
        data = _list_folders(
            lister, classes, earlier, files[0], files[1], val_fraction, training, split
        )
    data = given_splits.followed(data, split, holds_out)
    if split == "test" and not len(data.val):
        raise UsageError(f"--split test needs a folder test/, test shards or test rows in {root}.")
    if training:
        _check_trainable(data.train, data.classes, data.notes)
    return data


def _list_folders(
    lister: Lister,
    classes: list[str] | None,
    earlier: Sequence[str],
    train_labels: Path | None,
    val_labels: Path | None,
    val_fraction: float | None,
    training: bool,
    split: str,
) -> ImageData:
    """List the folders. The validation split is empty if none is to be evaluated on."""
    root, folders = lister.root, lister.folders
    source, table = folders.get("train", root), None
    _check_layout(lister, training, bool(train_labels), val_labels, val_fraction)
    has_scored = ("test" if split == "test" else "val") in folders
    if train_labels and (training or not classes or split == "train" or not has_scored):
        table = lister.table(source, train_labels, classes or ())
    if not classes:
        only = folders.get("val", folders.get("test", root)) if not training else root
        classes = table.classes() if table else lister.classes(folders.get("train", only), earlier)
    scored = _scored_folder(lister, split, classes, bool(val_labels), val_fraction is not None)
    train = val = Split(root, [], np.zeros(0, dtype=np.int64))
    if training or not scored or split == "train":
        train = (
            lister.by_table(source, table, classes)
            if table
            else lister.by_folder(source, classes, "--train-labels")
        )
    if scored and val_labels:
        val = lister.by_whole_table(scored, val_labels, classes)
    elif scored:
        val = lister.by_folder(scored, classes, "--val-labels")
    elif val_labels:
        val = lister.by_table(source, lister.table(source, val_labels, classes), classes)
    if (scored or val_labels) and not len(val):
        raise UsageError(f"{root} has no validation images. Add some to {scored or val_labels}.")
    roles = _roles(source if training else None, scored)
    return ImageData(classes, train, val, roles + lister.notes + describe_others(lister.others))


def _check_layout(
    lister: Lister,
    training: bool,
    has_table: bool,
    val_labels: Path | None,
    fraction: float | None,
) -> None:
    root, folders, val = lister.root, lister.folders, lister.folders.get("val")
    if val_labels and not (val or "test" in folders or has_table):
        raise UsageError(f"--val-labels needs a folder val/ in {root}, or --train-labels.")
    if (val or val_labels) and fraction is not None:
        raise UsageError(
            f"--val-fraction has no effect, since {val or val_labels} exists. Leave it out."
        )
    if val and training and not ("train" in folders or has_table):
        raise UsageError(f"{root} has {val.name}/ but no train/. Add it, or use eval.")


def _roles(train: Path | None, scored: Path | None) -> list[str]:
    """Say which folder is which split, unless they have the plain names."""
    if not scored or (
        scored.name.lower() in layout.VAL_NAMES and (not train or train.name.lower() == "train")
    ):
        return []
    trained = f"{train.name}/ is the training split, and " if train else ""
    return [f"{trained}{scored.name}/ is the split that is scored"]


def _check_trainable(train: Split, classes: list[str], notes: list[str]) -> None:
    counts = train.counts(len(classes))
    if not len(train):
        raise UsageError(f"{train.root} has no training images. Mark some rows as train.")
    if np.count_nonzero(counts) < 2:
        raise UsageError(
            f"{train.root} has images of one class only ({classes[int(counts.argmax())]}). "
            "Give --data the folder that holds two or more class folders."
        )
    if empty := [name for name, count in zip(classes, counts, strict=True) if not count]:
        notes.append(f"{len(empty)} classes have no training images, such as {empty[0]!r}")
