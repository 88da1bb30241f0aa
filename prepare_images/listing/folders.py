"""The images in one folder, with their classes from its subfolders or from a table."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from common.data.folders import describe_others, list_entries, walk
from common.data.names import NameIndex
from common.data.threads import create_progress_bar
from common.errors import UsageError
from common.images.class_lists import sort_classes
from common.images.reading.decoding import EXTENSIONS
from prepare_images.entries import Entry, Listing
from prepare_images.listing.layout import list_subfolders
from prepare_images.tables.label_table import LabelTable

_MASK = re.compile(r"(.+?)[ _.-](masks?|seg|segmentation|gt|labels?)([ _-]?\d+)?", re.IGNORECASE)
_NOT_IN_A_CLASS_FOLDER = (".yaml", ".json", ".jsonl", ".py")
_LINKS_SHOWN = 3
_CLASSES_SHOWN = 3


def _find_masks(names: Sequence[str]) -> set[str]:
    """Return the files such as NAME_mask.png that lie beside an image NAME."""
    stems = {name: posixpath.splitext(name)[0] for name in names}
    all_stems = set(stems.values())
    matches = {name: _MASK.fullmatch(stem) for name, stem in stems.items()}
    return {name for name, match in matches.items() if match and match[1] in all_stems}


def _holds_other_things(folder: Path) -> bool:
    """Whether a folder without images holds subfolders or program files, as runs/ does.

    Such a folder is not taken for a class that is still empty.
    """
    return any(
        entry.is_dir() or entry.name.endswith(_NOT_IN_A_CLASS_FOLDER)
        for entry in list_entries(folder)
    )


class ImageFolder:
    """A folder below the listing's root. `elsewhere` names the folders of the other splits."""

    def __init__(self, listing: Listing, folder: str, elsewhere: Collection[str]) -> None:
        self.folder = folder
        self.path = listing.root / folder
        self.elsewhere = elsewhere
        self.other_files: Counter[str] = Counter()  # by their suffix
        self._listing = listing

    @cached_property
    def names(self) -> list[str]:
        """The images below the folder. Masks become entries that are left out."""
        links_upwards: list[Path] = []
        walked = walk(self.path, tuple(EXTENSIONS), self.other_files, links_upwards)
        names = list(create_progress_bar("listing", walked))
        if not self.folder:  # the root also holds the other splits' folders
            other_splits = tuple(f"{name}/" for name in self.elsewhere)
            names = [name for name in names if not name.startswith(other_splits)]
        for link in links_upwards[:_LINKS_SHOWN]:
            self._listing.note(f"Passed over {link}, a link to a folder above it")
        if masks := _find_masks(names):
            self._listing.note(
                f"Passed over {len(masks)} masks of other images, such as {min(masks)}"
            )
            self._leave_out(sorted(masks), "the mask of another image")
        return [name for name in names if name not in masks]

    def _make_entry(self, name: str, labels: tuple[str, ...], split: str) -> Entry:
        return Entry(f"{self.folder}/{name}" if self.folder else name, name, labels, split)

    def _leave_out(self, names: Sequence[str], reason: str) -> None:
        """Add these images to the listing as entries that are not used."""
        for name in names:
            entry = self._make_entry(name, labels=(), split="")
            entry.left_out = reason
            self._listing.entries.append(entry)

    def find_classes(self) -> list[str]:
        """Return the names of the class folders."""
        names = list_subfolders(self.path)
        if not self.folder:
            names = [name for name in names if name not in self.elsewhere]
        with_images = {name.partition("/")[0] for name in self.names if "/" in name}
        return sort_classes(
            name
            for name in names
            if name in with_images or not _holds_other_things(self.path / name)
        )

    def has_class_folders(self, classes: list[str]) -> bool:
        """Whether the folder has subfolders, and each of them is one of the `classes`."""
        names = list_subfolders(self.path)
        known = NameIndex(classes)
        return bool(names) and all(known.find(name) is not None for name in names)

    def label_by_folders(self, split: str, classes: list[str], table_flag: str) -> list[Entry]:
        """Return an entry for each image, with the class of its subfolder.

        Errors name `table_flag` as the way to give the classes in a table instead.
        """
        remedy = f", or name their classes with {table_flag} FILE" if self.names else ""
        loose = [name for name in self.names if "/" not in name]
        if len(loose) == len(self.names):
            passed_over = "".join(f" {note}" for note in describe_others(self.other_files))
            raise UsageError(
                f"{self.path} has no images in class folders. Put each class's images in a folder "
                f"of its own{remedy}.{passed_over}"
            )
        if loose:
            self._listing.note(f"Left out {len(loose)} images in {self.path}: in no class folder")
            self._leave_out(loose, "in no class folder")
        names_by_folder: dict[str, list[str]] = {}
        for name in self.names:
            if "/" in name:
                names_by_folder.setdefault(name.partition("/")[0], []).append(name)
        known = NameIndex(classes)
        numbers = {}
        for subfolder in names_by_folder:
            number = known.find(subfolder)
            if number is None:
                raise UsageError(
                    f"{self.path / subfolder} is not one of the {len(classes)} classes "
                    f"({', '.join(classes[:_CLASSES_SHOWN])}, ...). Rename or remove it, check "
                    f"--classes{remedy}."
                )
            numbers[subfolder] = number
        subfolders = list(names_by_folder)
        if all(name.isdecimal() for name in classes):  # so that 2 comes before 10
            subfolders.sort(key=numbers.__getitem__)
        entries = []
        for subfolder in subfolders:
            labels = (classes[numbers[subfolder]],)
            entries += [
                self._make_entry(name, labels, split) for name in names_by_folder[subfolder]
            ]
        return entries

    def label_by_table(self, split: str, table: LabelTable, classes: list[str]) -> list[Entry]:
        """Return an entry for each image that the table names, with the labels that it gives.

        Other images are no error, since Kaggle keeps unlabelled ones in the same folder.
        """
        labelled = []
        for row, labels in table.resolve(classes):
            # A row's `file` is a position in `names`, and its `columns` are its other cells.
            entry = self._make_entry(self.names[row.file], labels, split)
            entry.columns = row.columns
            entry.left_out = row.left_out
            labelled.append(entry)
        self._listing.is_multi_label |= table.is_multi_label
        for finding in table.findings:
            self._listing.note(finding.text, finding.override)
        if table.unused_lines > 1:  # one is a header
            self._listing.note(
                f"{table.unused_lines} lines of {table.path} name no image in {self.path}"
            )
        if len(labelled) < len(self.names):
            counts = f"{len(labelled)} of {len(self.names)}"
            self._listing.note(f"{table.path} names {counts} images in {self.path}")
        return labelled

    def leave_out_unlabelled(self, labelled: Sequence[Entry]) -> None:
        """List the folder's images that are not among the `labelled` as left out."""
        named = {entry.name for entry in labelled}
        self._leave_out(
            [name for name in self.names if name not in named], "in no row of the table"
        )
