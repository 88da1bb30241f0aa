"""A table of labels: which file has which class."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from common.data.names import FileIndex, NameIndex
from common.errors import UsageError
from common.images.class_lists import ClassList
from prepare_images.entries import Finding
from prepare_images.options import Options
from prepare_images.tables import label_cells, label_columns, split_columns, text_tables

_TITLES_SHOWN = 8


class LabelRow(NamedTuple):
    line: int
    file: int  # a position in the folder's names
    labels: list[str]  # as the table spells them
    columns: Mapping[str, str]  # the other cells, by title
    left_out: str = ""


@dataclass
class LabelTable:
    path: Path
    files: Sequence[str]  # all of the folder
    rows: list[LabelRow] = field(default_factory=list)
    unused_lines: int = 0  # that name none of the files, a header among them
    is_multi_label: bool = False
    first_number: int | None = None  # of the first class, if a class list says so
    findings: list[Finding] = field(default_factory=list)

    def find_classes(self) -> list[str]:
        return label_cells.find_distinct(label for row in self.rows for label in row.labels)

    def _spell_labels(self, classes: Sequence[str]) -> dict[str, str]:
        """Return the class that each label stands for, by its name or by its number."""
        # Each label's first line in the table: in reverse, an earlier row overwrites a later one.
        first_lines = {label: row.line for row in reversed(self.rows) for label in row.labels}
        by_name = NameIndex(classes)
        # Where classes are named by numbers, an unknown number is a mistake and not a position.
        numbered = [] if any(map(str.isdecimal, classes)) else list(classes)
        first = label_cells.find_first_number(first_lines, ClassList(numbered, self.first_number))
        by_number = NameIndex([str(first + position) for position in range(len(numbered))])
        spellings = {}
        for label in sorted(first_lines, key=first_lines.__getitem__):
            position = by_name.find(label)
            if position is None:
                position = by_number.find(label)
            if position is None:
                example = f", such as {classes[0]!r}," if classes else ""
                raise UsageError(
                    f"{self.path}, line {first_lines[label]}: {label!r} is not a class. "
                    f"Use a class's name{example} or its index from {first}."
                )
            spellings[label] = classes[position]
        return spellings

    def resolve(self, classes: Sequence[str]) -> Iterator[tuple[LabelRow, tuple[str, ...]]]:
        """Yield a row for each file that the table names, with its labels spelt as in `classes`.

        The rows come in the files' order. A file with two rows that disagree is refused, and so is
        one without a label, unless the table is multi-label or the row is left out.
        """
        spellings = self._spell_labels(classes)
        sorted_rows = sorted(self.rows, key=lambda row: row.file)
        for file, rows in itertools.groupby(sorted_rows, key=lambda row: row.file):
            first_labels = None
            for row in rows:
                place = f"{self.path}, line {row.line}: {self.files[file]}"
                labels = tuple(sorted({spellings[label] for label in row.labels}))
                if not (labels or row.left_out or self.is_multi_label):
                    raise UsageError(
                        f"{place} has no class. Add it or, if an image may have none, pass "
                        "--multi-label to the FixRes app."
                    )
                if first_labels is None:
                    first_labels = labels
                    yield row, labels
                elif labels != first_labels:
                    raise UsageError(
                        f"{place} has two classes, in two rows. Keep one or, to give it several "
                        "labels, write them in one cell, as in cat|dog."
                    )


def _to_columns(table: text_tables.Table, lines: list[text_tables.Line]) -> dict[str, list[str]]:
    """Return all columns but that of the files. One without a title is called #1, #2 and so on."""
    width = max(len(table.header), *(len(line.cells) for line in lines))
    columns: dict[str, list[str]] = {}
    for number in range(width):
        title = table.header[number] if number < len(table.header) else ""
        if number != table.file_column:
            cells = [line.cells[number] if number < len(line.cells) else "" for line in lines]
            columns[title if title and title not in columns else f"#{number + 1}"] = cells
    return columns


def _describe(path: Path, titles: list[str], *, is_multi_label: bool) -> list[Finding]:
    """Return notes for the user on where the labels were found."""
    names = [title.lstrip("#") for title in titles[:_TITLES_SHOWN]]
    columns = f"column {names[0]}" if len(titles) == 1 else f"columns {', '.join(names)}"
    findings = [Finding(f"The labels are in the {columns} of {path.name}", "--label-column")]
    if is_multi_label:
        findings.append(Finding("An image may have several labels, or none", "--multi-label false"))
    return findings


def _find_lines_of_files(
    table: text_tables.Table, file_index: FileIndex
) -> tuple[list[text_tables.Line], list[int]]:
    """Return the lines that name a known file and have another cell, and those files' positions.

    The positions are in the list of files that `file_index` searches.
    """
    lines = []
    positions = []
    for line in table.lines:
        if len(line.cells) > max(1, table.file_column):
            position = file_index.find(line.cells[table.file_column])
            if position is not None:
                lines.append(line)
                positions.append(position)
    return lines, positions


def read(
    path: Path,
    files: Sequence[str],
    class_list: ClassList,
    elsewhere: Collection[str],
    options: Options,
) -> LabelTable:
    """Read a table of labels, and return its rows about `files`, the images of one folder.

    `elsewhere` names the folders of the other splits. A row whose path leads through one of those
    is not about these files, even if the file's name is the same.
    """
    file_index = FileIndex(files, elsewhere)
    table = text_tables.read(path, file_index)
    lines, positions = _find_lines_of_files(table, file_index)
    result = LabelTable(path, files, unused_lines=len(table.lines) - len(lines))
    if not lines:
        return result
    columns = _to_columns(table, lines)
    classes = class_list.names
    labels = label_columns.choose(path, columns, classes, options, has_header=bool(table.header))
    label_lists = labels.lists
    if label_lists is None:
        parts = label_cells.split_into_labels(
            path, labels.cells, classes, multi_label=options.multi_label
        )
        label_lists = [parts.get(cell, [cell]) for cell in labels.cells]
    other_columns = {title: cells for title, cells in columns.items() if title not in labels.titles}
    reasons = _find_reasons_to_leave_out(path, labels, label_lists, other_columns, options)
    for number, (line, file) in enumerate(zip(lines, positions, strict=True)):
        cells = {title: column[number] for title, column in other_columns.items()}
        result.rows.append(LabelRow(line.number, file, label_lists[number], cells, reasons[number]))
    result.is_multi_label = bool(options.multi_label) or any(
        len(parts) > 1 for parts in label_lists
    )
    result.first_number = class_list.first_number
    result.findings = _describe(path, labels.titles, is_multi_label=result.is_multi_label)
    return result


def _find_reasons_to_leave_out(
    path: Path,
    labels: label_columns.Labels,
    label_lists: list[list[str]],
    other_columns: Mapping[str, list[str]],
    options: Options,
) -> list[str]:
    """Return for each row why its image is not used, or "".

    Test rows and a labelling tool's open tasks are meant to have no class, so they are no error.
    """
    reasons = [""] * len(label_lists)
    if not all(label_lists):
        is_from_labelling_tool = "annotator" in other_columns or path.suffix.lower() == ".json"
        _, splits = split_columns.read_splits(other_columns, options.split_column)
        for number, parts in enumerate(label_lists):
            if not parts and (is_from_labelling_tool or (splits and splits[number] == "test")):
                reasons[number] = "no label"
    for number, is_uncertain in enumerate(labels.is_uncertain):
        if is_uncertain:
            reasons[number] = "an uncertain label"
    return reasons
