"""The images in a folder, with their classes from its subfolders or from a table."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from common.data.digests import progress_bar
from common.data.folders import describe_others, entries, is_clutter, is_hidden, walk
from common.data.names import NameIndex
from common.errors import UsageError
from common.images.listing import layout, tables
from common.images.listing.labels import in_order
from common.images.reading.decoding import EXTENSIONS, HEIF_EXTENSIONS
from common.images.splits import Split

_MASK = re.compile(r"(.+?)[ _.-](masks?|seg|segmentation|gt|labels?)([ _-]?\d+)?", re.IGNORECASE)


def walk_images(folder: Path, others: Counter[str]) -> Iterator[str]:
    return walk(folder, tuple(EXTENSIONS), others, loops=[])


def _folders_of(files: Sequence[str]) -> set[str]:
    return {file.partition("/")[0] for file in files if "/" in file}


def _masks_among(files: Sequence[str]) -> set[str]:
    """Return the files such as NAME_mask.png that lie beside a picture NAME."""
    stems = {file: posixpath.splitext(file)[0] for file in files}
    pictures = set(stems.values())
    return {f for f, stem in stems.items() if (m := _MASK.fullmatch(stem)) and m[1] in pictures}


def _has_images(folder: Path) -> bool:
    return any(walk_images(folder, Counter()))


def _holds_other_things(folder: Path) -> bool:
    """Whether a folder without images is more than a class that has none yet."""
    return any(
        e.is_dir() or e.name.endswith((".yaml", ".json", ".jsonl", ".py")) for e in entries(folder)
    )


class Lister:
    """Lists the folders of one data set, and collects what a user should be told of them."""

    def __init__(
        self, root: Path, has_tables: bool, is_basic: bool, options: tables.Options
    ) -> None:
        self.root, self.is_basic, self.options = root, is_basic, options
        self.folders = layout.split_folders(root, has_tables, is_basic)
        self._skips = is_hidden if options.is_literal else is_clutter
        self.notes: list[str] = []
        self.others: Counter[str] = Counter()
        self._files: dict[Path, list[str]] = {}

    def files(self, folder: Path) -> list[str]:
        if folder not in self._files:
            loops: list[Path] = []
            suffixes = tuple(EXTENSIONS - HEIF_EXTENSIONS if self.is_basic else EXTENSIONS)
            found = walk(
                folder, suffixes, self.others, None if self.is_basic else loops, self._skips
            )
            apart = tuple(f"{name}/" for name in self._elsewhere(folder) if folder == self.root)
            files = [file for file in progress_bar("listing", found) if not file.startswith(apart)]
            masks = set() if self.options.is_literal else _masks_among(files)
            self._files[folder] = [file for file in files if file not in masks]
            if masks:
                self.notes.append(
                    f"Passed over {len(masks)} masks of other images, such as {min(masks)}"
                )
            self.notes += [f"Passed over {link}, a link to a folder above it" for link in loops[:3]]
        return self._files[folder]

    def classes(self, folder: Path, earlier: Sequence[str]) -> list[str]:
        """Return the names of the class folders. Numbers keep the order of `earlier` weights."""
        names = layout.subfolders(folder, self._skips)
        if folder == self.root:
            names = [name for name in names if name not in self._elsewhere(folder)]
        if not self.options.is_literal:  # a folder of other things, such as runs/, is no class
            filled = _folders_of(self.files(folder))
            names = [
                name for name in names if name in filled or not _holds_other_things(folder / name)
            ]
        if folder == self.root:
            self.notes += [
                f"{name}/ is taken for a class" for name in names if layout.is_split(name)
            ]
        if self.is_basic or in_order(names) == names:
            return names
        if set(names) <= set(earlier):
            return [name for name in earlier if name in set(names)]
        self.notes.append(
            "The classes are numbers, so they are in the order 1, 2, 10. "
            "For weights that were trained in the order 1, 10, 2, give --classes FILE"
        )
        return in_order(names)

    def by_folder(self, folder: Path, classes: list[str], table_flag: str) -> Split:
        found = self.files(folder)
        files = [file for file in found if "/" in file]
        remedy = f", or name their classes with {table_flag} FILE" if found else ""
        if not files:
            passed_over = "".join(f" {note}" for note in describe_others(self.others))
            raise UsageError(
                f"{folder} has no images in class folders. Put each class's images in a folder "
                f"of its own{remedy}.{passed_over}"
            )
        if loose := len(found) - len(files):
            self.notes.append(f"Left out {loose} images in {folder}: in no class folder")
        index = NameIndex(classes)
        label_of = {name: index.find(name) for name in layout.subfolders(folder, self._skips)}
        labels = [label_of[file.partition("/")[0]] for file in files]
        if None in labels:
            name = files[labels.index(None)].partition("/")[0]
            raise UsageError(
                f"{folder / name} is not one of the {len(classes)} classes "
                f"({', '.join(classes[:3])}, ...). Rename or remove it, check --classes{remedy}."
            )
        values = np.array(labels, dtype=np.int64)
        if not self.is_basic and all(name.isdecimal() for name in classes):
            order = np.argsort(values, kind="stable")  # as if the numbers had leading zeros
            return Split(folder, [files[item] for item in order], values[order])
        return Split(folder, files, values)

    def has_class_folders(self, folder: Path, classes: list[str]) -> bool:
        names, index = layout.subfolders(folder), NameIndex(classes)
        return bool(names) and all(index.find(name) is not None for name in names)

    def _elsewhere(self, folder: Path) -> set[str]:
        return {other.name for other in self.folders.values() if other != folder}

    def table(self, folder: Path, path: Path, classes: Sequence[str]) -> tables.Table:
        files, elsewhere = self.files(folder), self._elsewhere(folder)
        table = tables.read_table(path, files, classes, elsewhere, self.options)
        if not table.rows:
            raise UsageError(f"no row of {path} names an image in {folder}. Check both paths.")
        return table

    def by_table(self, folder: Path, table: tables.Table, classes: list[str]) -> Split:
        """List the images that a table names. Kaggle keeps unlabelled ones in the same folder."""
        files = self.files(folder)
        labels = dict(sorted(table.labels(files, classes).items()))
        self._note_unused(table.path, table.unused, folder)
        if len(labels) < len(files):
            self.notes.append(
                f"{table.path} names {len(labels)} of {len(files)} images in {folder}"
            )
        named, columns = [files[item] for item in labels], table.columns_for(list(labels))
        if all(len(own) == 1 for own in labels.values()):
            return Split(
                folder, named, np.array([*labels.values()], np.int64).ravel(), columns=columns
            )
        sets = np.zeros((len(labels), len(classes)), bool)
        for row, own in zip(sets, labels.values(), strict=True):
            row[list(own)] = True
        by_rarity = np.argsort(sets.sum(0), kind="stable")
        rarest = np.where(sets.any(1), by_rarity[sets[:, by_rarity].argmax(1)], by_rarity[-1])
        return Split(folder, named, rarest, columns=columns, label_sets=sets)

    def by_whole_table(self, folder: Path, path: Path, classes: list[str]) -> Split:
        """List a split to evaluate on, where every image must have a class."""
        if not classes:
            raise UsageError(
                f"--val-labels needs a class list: add {self.root}/train, or --classes."
            )
        files, elsewhere = self.files(folder), self._elsewhere(folder)
        table = tables.read_table(path, files, classes, elsewhere, self.options)
        if missing := sorted(set(range(len(files))) - {file for _, file, _ in table.rows}):
            raise UsageError(
                f"{path} has no class for {len(missing)} images, such as {files[missing[0]]}. "
                "Add a line 'name class' for each, or a row to its table."
            )
        return self.by_table(folder, table, classes)

    def own_table(self, split: str) -> Path | None:
        """Return the table that a tool has put beside images that lie in no class folders."""
        folder = self.folders.get(split, self.root)
        if self.options.is_literal or (self.folders and split not in self.folders):
            return None
        if sum(map(_has_images, (folder / name for name in layout.subfolders(folder)[:9]))) > 1:
            return None
        found = walk(self.root, (".parquet",), Counter(), [])
        named = [name for name in found if (layout.split_named(name) or "train") == split]
        usual = [folder / f"metadata{suffix}" for suffix in (".jsonl", ".csv", ".parquet")]
        own = list(filter(Path.is_file, usual)) if self.folders or split == "train" else []
        own = own or ([self.root / name for name in named] if len(named) == 1 else [])
        self.notes += [f"The labels are those of {path}" for path in own[:1]]
        return next(iter(own), None)

    def _note_unused(self, path: Path, unused: int, folder: Path) -> None:
        if unused > 1:  # one is a header
            self.notes.append(f"{unused} lines of {path} name no image in {folder}")
