"""index.csv, which a person may have corrected and a spreadsheet may have saved."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common import csv_files
from common.data.names import NameIndex, fold_name
from common.errors import UsageError
from common.images.class_lists import sort_classes
from common.images.index.record import SPLITS, Description, Row

_TITLES = ("file", "label", "split", "group", "left_out")
_REQUIRED_TITLES = ("file", "label", "split")
_BETWEEN_LABELS = "|"
_SPLIT_NAMES = {name: name for name in SPLITS}
_SPLIT_NAMES |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_NOT_A_REASON = ("no", "false", "0", "-")  # as people may type in `left_out`
_ROWS_BEFORE_THE_HEADER = 10


def encode(rows: Sequence[Row]) -> bytes:
    """Return the content of index.csv."""
    cells = (
        (row.file, _BETWEEN_LABELS.join(row.labels), row.split, row.group, row.left_out)
        for row in rows
    )
    return csv_files.encode(_TITLES, cells)


def _read_titles_and_body(path: Path) -> tuple[list[str], list[list[str]]]:
    """Return the header's titles in one spelling, and the rows below it that are not blank."""
    lines = csv_files.read(path)
    for number, line in enumerate(lines[:_ROWS_BEFORE_THE_HEADER]):
        titles = [fold_name(cell).replace(" ", "_") for cell in line]
        if set(_REQUIRED_TITLES) <= set(titles):
            body = [cells for cells in lines[number + 1 :] if any(map(str.strip, cells))]
            return titles, body
    raise UsageError(
        f"{path} is no index, since it lacks the columns file, label and split. The prepare "
        "command writes one. To use a table of labels, give it as --train-labels."
    )


def _read_cells(path: Path) -> list[list[str]]:
    """Return the cells of the rows below the header, in the order of `_TITLES`."""
    titles, body = _read_titles_and_body(path)
    for title in _TITLES:
        if titles.count(title) > 1:
            raise UsageError(f"{path} has two columns called {title}. Keep one.")
    if tuple(titles) == _TITLES and all(len(cells) == len(_TITLES) for cells in body):
        return body
    rows = []
    for cells in body:
        if any(map(str.strip, cells[len(titles) :])):
            raise UsageError(f"{path} has more cells than titles in the row {','.join(cells)!r}.")
        by_title = dict(zip(titles, cells, strict=False))
        rows.append([by_title.get(title, "") for title in _TITLES])
    return rows


class _Labels:
    """Reads cells of labels. A name in another letter case or spacing is the same class."""

    def __init__(self, classes: list[str]) -> None:
        self._classes = classes
        self._known = NameIndex(classes)
        self._by_cell: dict[str, tuple[str, ...]] = {}
        self.new_classes: dict[str, str] = {}  # by their folded names

    def _spell(self, name: str) -> str:
        """Return a label as its class is spelt. A new class keeps its first spelling."""
        position = self._known.find(name)
        if position is None:
            return self.new_classes.setdefault(fold_name(name), name.strip())
        return self._classes[position]

    def read(self, cell: str) -> tuple[str, ...]:
        """Return a cell's labels. A bar parts them, unless it is in a class's name."""
        if cell not in self._by_cell:
            is_one_class = self._known.find(cell) is not None
            names = [cell] if is_one_class else filter(str.strip, cell.split(_BETWEEN_LABELS))
            self._by_cell[cell] = tuple(dict.fromkeys(map(self._spell, names)))
        return self._by_cell[cell]


def _update_classes(path: Path, rows: list[Row], description: Description) -> Description:
    """Return the description with the classes that the rows have after a person's edits.

    A class that has lost all its rows is dropped, and a new one is added. A new label that no
    training row has is refused, as a likely typing error. `path` is the table's, for messages.
    """
    used = {label for row in rows for label in row.labels}
    old_classes = description.classes
    classes = [name for name in old_classes if name in used or name in description.empty_classes]
    new_classes = sort_classes(used - set(old_classes))
    trained = {label for row in rows if row.split == "train" for label in row.labels}
    untrained = [name for name in new_classes if name not in trained]
    if old_classes and trained and untrained:
        raise UsageError(
            f"{path} has the label {untrained[0]!r}, which no training row has. Check its spelling."
        )
    classes += new_classes
    if old_classes == sort_classes(old_classes):  # any other order is the user's, and stays
        classes = sort_classes(classes)
    notes = list(description.notes)
    if old_classes and new_classes:
        notes.append(f"{path.name} has new classes: {', '.join(new_classes)}")
    is_multi_label = description.is_multi_label or any(len(row.labels) > 1 for row in rows)
    return replace(description, classes=classes, is_multi_label=is_multi_label, notes=notes)


def read(
    path: Path, description: Description, files: Sequence[str]
) -> tuple[list[Row], Description]:
    """Return the rows, and the description with the classes that they now have.

    `files` are those that the index was written with. The rows come in their order, with any new
    ones at the end, so that sorting the table changes no training.
    """
    known_files = NameIndex(files)
    labels = _Labels(description.classes)
    rows: dict[str, Row] = {}
    for file, label, split, group, left_out in _read_cells(path):
        position = known_files.find(file)
        if position is None:
            file = file.strip().replace("\\", "/").removeprefix("./")
            position = known_files.find(file)
        if position is not None:
            file = files[position]
        left_out = "" if left_out.strip().lower() in _NOT_A_REASON else left_out.strip()
        split_name = _SPLIT_NAMES.get(split) or _SPLIT_NAMES.get(fold_name(split), "")
        is_complete = bool(file and split_name)
        if not left_out and not is_complete:
            raise UsageError(
                f"{path} has the split {split!r} for the file {file!r}. Write train, val or test "
                "there, or a reason under left_out."
            )
        row = Row(file, labels.read(label), split_name, group.strip(), left_out)
        # A row may be repeated, but not with other cells.
        if rows.setdefault(file, row) != row:
            raise UsageError(f"{path} has two different rows for {file}. Keep one.")
    ordered = [rows.pop(file) for file in files if file in rows]
    ordered += sorted(rows.values(), key=lambda row: row.file.split("/"))
    description = _update_classes(path, ordered, description)
    for row in ordered:
        if not (row.labels or row.left_out or description.is_multi_label):
            raise UsageError(f"{path} has no label for {row.file}. Add one, or delete the row.")
    return ordered, description
