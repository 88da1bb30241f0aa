"""Listing a data set, in whichever layout it is."""

import os

from common.errors import UsageError
from common.images.class_lists import ClassList, read_class_list
from prepare_images.entries import Listing
from prepare_images.listing import layout, shard_sets
from prepare_images.listing.folder_sets import FolderSet
from prepare_images.options import Options
from prepare_images.shards import series
from prepare_images.tables import split_columns


def _read_classes(options: Options) -> ClassList | None:
    """Return the classes of --classes, or else those of the network that is to be scored."""
    network_classes = []
    if options.network_classes:
        # The app passes these names in a file, parted by NUL characters.
        network_classes = os.fsdecode(options.network_classes.read_bytes()).split("\0")
    if not options.classes:
        return ClassList(network_classes) if network_classes else None
    train_folder = layout.find_split_folders(options.data).get("train", "")
    class_folders = layout.list_subfolders(options.data / train_folder)
    # A line that has one of these known names is not mistaken for a header or a comment.
    return read_class_list(options.classes, {*network_classes, *class_folders})


def list_images(options: Options) -> Listing:
    """Return the images with their labels, and with the splits that the data itself gives."""
    if not options.data.is_dir():
        raise UsageError(
            f"--data {options.data} is not a folder. Give one with a folder for each class, or the "
            "images' folder with their table as --train-labels."
        )
    class_list = _read_classes(options)
    if shards := series.find_shards(options.data):
        if options.train_labels or options.val_labels:
            raise UsageError(
                f"the shards in {options.data} hold their labels. Leave the label table out."
            )
        listing = shard_sets.list_shards(options, shards, class_list)
    else:
        listing = FolderSet(options, class_list).list_images()
    split_columns.assign_splits(listing, options)
    _require_each_file_once(listing)
    return listing


def _require_each_file_once(listing: Listing) -> None:
    """Refuse a file that is listed in two splits."""
    splits: dict[str, str] = {}
    for entry in listing.entries:
        if splits.setdefault(entry.file, entry.split) != entry.split:
            raise UsageError(
                f"{listing.root / entry.file} is in the tables of both {splits[entry.file]} and "
                f"{entry.split}. Keep it in one."
            )
