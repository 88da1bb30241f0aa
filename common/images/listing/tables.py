"""Label tables: which file has which class, as pandas, Excel and Kaggle write it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from common.data import groups
from common.data.names import FileIndex, NameIndex, folded
from common.errors import UsageError
from common.files import read_text
from common.images.listing import given_splits, labels, records
from common.images.listing.labels import CLASS_TITLE, class_name

_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_FILE_TITLE = re.compile(r"(image|img|file|photo)s?[ _-]?(id|name|path)?|path|name|id", re.I)
_ROW_TITLE = re.compile(r"|id|index|unnamed: 0|#", re.I)
_OF_TOOLS = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time")
_SAMPLED_ROWS = 1000  # of a long table, to choose its delimiter and its column of files

Row = tuple[int, list[str]]  # a line's number, and its cells


@dataclass(frozen=True)
class Options:
    label_column: str | None = None
    first_index: int | None = None  # the number of the first class in the class list
    is_literal: bool = False  # for stored runs: every row is used, and every cell is one class


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[tuple[int, int, str]]  # a line's number, its file's index and its class
    unused: int  # lines that name none of the files, a header among them
    columns: Mapping[str, list[str]] = field(default_factory=dict)  # the others, by title
    options: Options = Options()

    def _lists(self, classes: Sequence[str] = ()) -> dict[str, list[str]] | None:
        """Return the labels in each cell, if any holds several."""
        if self.options.is_literal:
            return None
        known = NameIndex(classes)
        others = [name for name in {name for *_, name in self.rows} if known.find(name) is None]
        lists = labels.as_lists([*others, *classes]) or {}
        own = {name: lists[name] for name in others if lists}
        return own if any(len(parts) > 1 for parts in own.values()) else None

    def classes(self) -> list[str]:
        lists = self._lists() or {}
        cells = (lists.get(name, [name]) for _, _, name in self.rows if name)
        return labels.distinct_classes(itertools.chain.from_iterable(cells))

    def labels(self, files: Sequence[str], classes: Sequence[str]) -> dict[int, tuple[int, ...]]:
        """Return each named file's classes, all as indices. Beside lists, a cell may be empty."""
        by_class, found = NameIndex(classes), dict[int, tuple[int, ...]]()
        lists = self._lists(classes) or {}
        cells = {name: lists.get(name, [name]) for *_, name in self.rows}
        # Where classes are named by numbers, an unknown number is a mistake and not an index.
        count = 0 if any(name.isdecimal() for name in classes) else len(classes)
        stated = None if self.options.is_literal else self.options.first_index
        first = labels.first_index(set().union(*cells.values()), count, stated)
        by_number = NameIndex([str(first + index) for index in range(count)])

        def index_of(name: str, line: int, file: int) -> int:
            if not name:
                raise UsageError(f"{self.path}, line {line}: {files[file]} has no class. Add it.")
            label = by_class.find(name)
            if label is None and (label := by_number.find(name)) is None:
                example = f", such as {classes[0]!r}," if classes else ""
                raise UsageError(
                    f"{self.path}, line {line}: {name!r} is not a class. "
                    f"Use a class's name{example} or its index from {first}."
                )
            return label

        for line, file, cell in self.rows:
            own = tuple(sorted({index_of(name, line, file) for name in cells[cell]}))
            if found.setdefault(file, own) != own:
                raise UsageError(
                    f"{self.path}, line {line}: {files[file]} has two classes, in two rows. Keep "
                    "one or, to give it several labels, write them in one cell, as in cat|dog."
                )
        return found

    def columns_for(self, items: Sequence[int]) -> dict[str, list[str]]:
        rows = {file: row for row, (_, file, _) in enumerate(self.rows)}
        return {title: [own[rows[item]] for item in items] for title, own in self.columns.items()}


def _delimited(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    return [row for row in rows if any(row[1])]


def _spaced(text: str, files: FileIndex) -> list[Row]:
    """Split `name class` lines. Both may hold spaces, so take the longest start that is a file."""
    rows = []
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        gaps = reversed(list(_SEPARATOR.finditer(line[:300])))
        gap = next((gap for gap in gaps if files.find(line[: gap.start()]) is not None), None)
        if line:
            rows.append((number, [line[: gap.start()], line[gap.end() :]] if gap else [line]))
    return rows


def _header(rows: list[Row], files: FileIndex) -> list[str]:
    """Return the titles: the last of the first rows that has a known one and names no file."""
    for _, cells in reversed(rows[:10]):
        is_titled = any(CLASS_TITLE.fullmatch(c) or _FILE_TITLE.fullmatch(c) for c in cells)
        if is_titled and len(cells) > 1 and all(files.find(c) is None for c in cells if "." in c):
            return cells
    return []


def _file_column(rows: list[Row], files: FileIndex) -> tuple[tuple[int, int, bool], int]:
    """Return the column that names most files, after its merit: row numbers can match too."""
    header = _header(rows, files)
    sample = [cells for _, cells in rows[:: 1 + len(rows) // _SAMPLED_ROWS] if len(cells) > 1]
    best = (0, 0, False), 0
    for column in range(min(max(map(len, sample), default=0), 100)):
        title = header[column] if column < len(header) else ""
        cells = [] if CLASS_TITLE.fullmatch(title) else [c[column] for c in sample if c[column:]]
        found = {files.find(cell): cell for cell in cells}
        found.pop(None, None)
        with_extension = sum("." in cell for cell in found.values())
        merit = (with_extension, len(found), bool(found and _FILE_TITLE.fullmatch(title)))
        best = max(best, (merit, column), key=lambda pair: pair[0])
    return best


def _class_names(
    path: Path,
    header: list[str],
    cells: Mapping[int, list[str]],
    classes: Sequence[str],
    title: str | None,
) -> list[str]:
    """Return each row's class, from a column chosen by its title or else by its content."""
    known, titles = NameIndex(classes), header + [""] * (max(cells) + 1 - len(header))
    columns = {index: list(map(_class_in, own)) for index, own in cells.items()}
    found = [index for index in columns if CLASS_TITLE.fullmatch(titles[index])]
    if title and not (found := [i for i in columns if folded(titles[i]) == folded(title)]):
        raise UsageError(f"{path} has no column {title}, only {', '.join(header)}.")
    if not found:
        columns = {i: own for i, own in columns.items() if not _is_about_rows(titles[i], own)}
        filled = [index for index, cells in columns.items() if any(cells)] or list(columns)
        found = [i for i in filled if not (header and _ROW_TITLE.fullmatch(titles[i]))]
        found = found or [i for i in filled if len(set(columns[i])) < len(columns[i])]
        if not found:
            raise UsageError(f"{path} has no column of classes. Add one, and head it 'label'.")
        if header and (names := _one_hot({titles[index]: columns[index] for index in found})):
            return names
    found = [i for i in found if None not in map(known.find, set(columns[i]))] or found
    words = [index for index in found if not all(cell.isdecimal() for cell in columns[index])]
    first = columns[(words or found)[0]]
    # A column of numbers may stand beside that of the names, as long as they agree.
    pairs = (set(zip(first, columns[index], strict=True)) for index in found)
    rivals = {tuple(columns[index]) for index in words or found}
    if len(rivals) > 1 or any(len(own) > len(set(first)) for own in pairs):
        shown = [repr(titles[index] or index + 1) for index in found[:5]]
        raise UsageError(
            f"{path}: the class could be in the columns {', '.join(shown)}. "
            "Name the one that holds each image's class with --label-column."
        )
    return first


def _class_in(cell: str) -> str:
    """Tools write a list of labels, even of one, as JSON or as Python does."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        with suppress(ValueError, RecursionError):
            return labels.as_cell(json.loads(cell.replace("'", '"')))
    return class_name(cell)


def _is_about_rows(title: str, cells: list[str]) -> bool:
    has_ids = groups.is_title(title) and re.search(r"\d", "".join(cells))  # "animal" may be a class
    return bool(has_ids or given_splits.is_column(title, cells) or title in _OF_TOOLS)


def _one_hot(columns: Mapping[str, list[str]]) -> list[str] | None:
    """Return the titles of each row's ones, if the columns hold nothing but ones and zeros."""
    rows = [
        [cell.removesuffix(".0") for cell in row] for row in zip(*columns.values(), strict=True)
    ]
    if len(columns) < 2 or any({*row} - {"0", "1"} for row in rows):
        return None
    return [
        "|".join(t for t, mark in zip(columns, row, strict=True) if mark == "1") for row in rows
    ]


def _rows(path: Path, files: FileIndex) -> tuple[list[Row], int]:
    """Return the rows in the form that names most files, and the column of those."""
    if path.suffix.lower() in records.SUFFIXES:
        rows = list(enumerate(records.read(path)))
        return rows, _file_column(rows, files)[1]
    text = read_text(path)
    forms = [_delimited(path, text, delimiter) for delimiter in ",;\t|" if delimiter in text]
    layouts = [(*_file_column(rows, files), rows) for rows in forms]
    if not any(merit[1] > _SAMPLED_ROWS / 4 for merit, *_ in layouts):  # slow on a long table
        rows = _spaced(text, files)
        layouts.append((*_file_column(rows, files), rows))
    _, column, rows = max(layouts, key=lambda layout: layout[0][:2])
    return rows, column


def read_table(
    path: Path,
    files: Sequence[str],
    classes: Sequence[str] = (),
    elsewhere: Collection[str] = (),
    options: Options = Options(),
) -> Table:
    """Read the rows about `files`. A path through a folder named in `elsewhere` is not theirs."""
    index = FileIndex(files, elsewhere)
    rows, column = _rows(path, index)
    found = [(n, index.find(c[column]), c) for n, c in rows if c[column:] and len(c) > 1]
    own = [(number, file, cells) for number, file, cells in found if file is not None]
    if not own:
        return Table(path, [], len(rows))
    header = _header(rows, index)
    places = set(range(max(len(header), *(len(cells) for *_, cells in own)))) - {column}
    cells = {i: [c[i] if c[i:] else "" for *_, c in own] for i in sorted(places)}
    names = _class_names(path, header, cells, classes, options.label_column)
    titled = {(header[i] if header[i:] else "") or f"{i + 1}": c for i, c in cells.items()}
    others = {title: c for title, c in titled.items() if list(map(_class_in, c[:50])) != names[:50]}
    others = {} if options.is_literal else others
    named = [(number, file, name) for (number, file, _), name in zip(own, names, strict=True)]
    table = Table(path, named, len(rows) - len(own), others, options)
    return table if all(names) else _without_open_rows(table)


def _without_open_rows(table: Table) -> Table:
    """Leave out the rows that are meant to have no class: test rows, and a tool's open tasks."""
    sides = (given_splits.sides_of(table.columns) or ("", [""] * len(table.rows)))[1]
    is_of_tool = "annotator" in table.columns or table.path.suffix.lower() == ".json"
    pairs = enumerate(zip(table.rows, sides, strict=True))
    kept = [i for i, (row, side) in pairs if row[2] or not (is_of_tool or side == "test")]
    columns = {title: [own[i] for i in kept] for title, own in table.columns.items()}
    return replace(table, rows=[table.rows[i] for i in kept], columns=columns)
