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
        first_lines = {label: row.line for row in reversed(self.rows) for label in row.labels}
        by_name = NameIndex(classes)
        # Where classes are named by numbers, an unknown number is a mistake and not a position.
        numbered = [] if any(map(str.isdecimal, classes)) else list(classes)
        first = label_cells.find_first_number(first_lines, ClassList(numbered, self.first_number))
        by_number = NameIndex([str(first + position) for position in range(len(numbered))])
        spellings = {}
        for label in sorted(first_lines, key=first_lines.__getitem__):
            position = by_name.find(label)
            position = by_number.find(label) if position is None else position
            if position is None:
                example = f", such as {classes[0]!r}," if classes else ""
                raise UsageError(
                    f"{self.path}, line {first_lines[label]}: {label!r} is not a class. "
                    f"Use a class's name{example} or its index from {first}."
                )
            spellings[label] = classes[position]
        return spellings

    def resolve(self, classes: Sequence[str]) -> Iterator[tuple[LabelRow, tuple[str, ...]]]:
        """Yield one row for each named file, in the files' order, with its labels as `classes`."""
        spellings = self._spell_labels(classes)
        by_file = itertools.groupby(sorted(self.rows, key=lambda r: r.file), lambda row: row.file)
        for file, rows in by_file:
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
    names = [title.lstrip("#") for title in titles[:_TITLES_SHOWN]]
    columns = f"column {names[0]}" if len(titles) == 1 else f"columns {', '.join(names)}"
    findings = [Finding(f"The labels are in the {columns} of {path.name}", "--label-column")]
    if is_multi_label:
        findings.append(Finding("An image may have several labels, or none", "--multi-label false"))
    return findings


def read(
    path: Path,
    files: Sequence[str],
    class_list: ClassList,
    elsewhere: Collection[str],
    options: Options,
) -> LabelTable:
    """Read the rows about `files`. A path through a folder named in `elsewhere` is not theirs."""
    file_index = FileIndex(files, elsewhere)
    table = text_tables.read(path, file_index)
    long_lines = [line for line in table.lines if len(line.cells) > max(1, table.file_column)]
    positions = [file_index.find(line.cells[table.file_column]) for line in long_lines]
    lines = [
        line for line, position in zip(long_lines, positions, strict=True) if position is not None
    ]
    result = LabelTable(path, files, unused_lines=len(table.lines) - len(lines))
    if not lines:
        return result
    columns = _to_columns(table, lines)
    classes = class_list.names
    labels = label_columns.choose(path, columns, classes, options, has_header=bool(table.header))
    lists = labels.lists
    if lists is None:
        parts = label_cells.split_into_labels(path, labels.cells, classes, options.multi_label)
        lists = [parts.get(cell, [cell]) for cell in labels.cells]
    others = {title: cells for title, cells in columns.items() if title not in labels.titles}
    reasons = _find_reasons_to_leave_out(path, labels, lists, others, options)
    named_files = [position for position in positions if position is not None]
    for number, (line, file) in enumerate(zip(lines, named_files, strict=True)):
        cells = {title: column[number] for title, column in others.items()}
        result.rows.append(LabelRow(line.number, file, lists[number], cells, reasons[number]))
    result.is_multi_label = bool(options.multi_label) or any(len(parts) > 1 for parts in lists)
    result.first_number = class_list.first_number
    result.findings = _describe(path, labels.titles, is_multi_label=result.is_multi_label)
    return result


def _find_reasons_to_leave_out(
    path: Path,
    labels: label_columns.Labels,
    lists: list[list[str]],
    others: Mapping[str, list[str]],
    options: Options,
) -> list[str]:
    """Test rows and a labelling tool's open tasks are meant to have no class."""
    reasons = [""] * len(lists)
    if not all(lists):
        is_of_a_tool = "annotator" in others or path.suffix.lower() == ".json"
        _, splits = split_columns.read_splits(others, options.split_column)
        for number, parts in enumerate(lists):
            if not parts and (is_of_a_tool or (splits and splits[number] == "test")):
                reasons[number] = "no label"
    for number in itertools.compress(itertools.count(), labels.is_uncertain):
        reasons[number] = "an uncertain label"
    return reasons
