"""Label tables: which file has which class, as pandas, Excel and Kaggle write it."""

import csv
import io
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from common.data.names import NameIndex
from common.errors import UsageError
from common.files import read_text
from common.images.listing.labels import CLASS_TITLE, class_name, distinct_classes

_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_FILE_TITLE = re.compile(r"(image|img|file|photo)s?[ _-]?(id|name|path)?|path|name|id", re.I)
_ROW_TITLE = re.compile(r"|id|index|unnamed: 0|#", re.I)
_SAMPLED_ROWS = 1000  # of a long table, to choose its delimiter and its column of files

Row = tuple[int, list[str]]  # a line's number, and its cells


class _Files:
    """Finds the file that a cell names: with or without its folders and its extension."""

    def __init__(self, files: Sequence[str], elsewhere: Collection[str]) -> None:
        self._elsewhere, self._paths = elsewhere, NameIndex(files)
        short: dict[str, int | None] = {}
        for index, file in enumerate(files):
            stem = posixpath.splitext(file)[0]
            for name in {stem, posixpath.basename(file), posixpath.basename(stem)}:
                short[name] = None if name in short else index
        self._short, self._owners = NameIndex(list(short)), list(short.values())

    def find(self, cell: str) -> int | None:
        parts = cell.strip().strip('"').replace("\\", "/").split("/")
        if any(part in self._elsewhere for part in parts[-3:-1]):
            return None
        for start in range(len(parts)):
            name = "/".join(parts[start:])
            if (index := self._paths.find(name)) is not None:
                return index
            if (place := self._short.find(name)) is not None:
                return self._owners[place]
        return None


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[tuple[int, int, str]]  # a line's number, its file's index and its class
    unused: int  # lines that name none of the files, a header among them

    def classes(self) -> list[str]:
        return distinct_classes(name for _, _, name in self.rows if name)

    def labels(self, files: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
        """Return each named file's class, both as indices."""
        by_class, labels = NameIndex(classes), dict[int, int]()
        # Where classes are named by numbers, an unknown number is a mistake and not an index.
        is_named = not any(name.isdecimal() for name in classes)
        by_number = NameIndex([str(index) for index in range(len(classes) * is_named)])
        for number, file, name in self.rows:
            if not name:
                raise UsageError(f"{self.path}, line {number}: {files[file]} has no class. Add it.")
            label = by_class.find(name)
            if label is None and (label := by_number.find(name)) is None:
                example = f", such as {classes[0]!r}," if classes else ""
                raise UsageError(
                    f"{self.path}, line {number}: {name!r} is not a class. "
                    f"Use a class's name{example} or its index from 0."
                )
            if labels.setdefault(file, label) != label:
                raise UsageError(
                    f"{self.path}, line {number}: {files[file]} has two classes. Keep one."
                )
        return labels


def _delimited(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    return [row for row in rows if any(row[1])]


def _spaced(text: str, files: _Files) -> list[Row]:
    """Split `name class` lines. Both may hold spaces, so take the longest start that is a file."""
    rows = []
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        gaps = reversed(list(_SEPARATOR.finditer(line[:300])))
        gap = next((gap for gap in gaps if files.find(line[: gap.start()]) is not None), None)
        if line:
            rows.append((number, [line[: gap.start()], line[gap.end() :]] if gap else [line]))
    return rows


def _header(rows: list[Row], files: _Files) -> list[str]:
    """Return the titles: the last of the first rows that has a known one and names no file."""
    for _, cells in reversed(rows[:10]):
        is_titled = any(CLASS_TITLE.fullmatch(c) or _FILE_TITLE.fullmatch(c) for c in cells)
        if is_titled and len(cells) > 1 and all(files.find(c) is None for c in cells if "." in c):
            return cells
    return []


def _file_column(rows: list[Row], files: _Files) -> tuple[tuple[int, int, bool], int]:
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
    path: Path, header: list[str], rows: list[list[str]], file_column: int, classes: Sequence[str]
) -> list[str]:
    """Return each row's class, from a column chosen by its title or else by its content."""
    width, known = max(*map(len, rows), len(header)), NameIndex(classes)
    titles = header + [""] * (width - len(header))
    columns = {
        index: [class_name(cells[index]) if cells[index:] else "" for cells in rows]
        for index in range(width)
        if index != file_column
    }
    found = [index for index in columns if CLASS_TITLE.fullmatch(titles[index])]
    if not found:
        filled = [index for index, cells in columns.items() if any(cells)] or list(columns)
        found = [i for i in filled if not (header and _ROW_TITLE.fullmatch(titles[i]))]
        found = found or [i for i in filled if len(set(columns[i])) < len(rows)]  # no row numbers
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
            "Keep one column that holds each image's class, and head it 'label'."
        )
    return first


def _one_hot(columns: Mapping[str, list[str]]) -> list[str] | None:
    """Return the title of each row's 1, if every row has a single one among zeros."""
    names = []
    for cells in zip(*columns.values(), strict=True):
        marks = [cell.removesuffix(".0") for cell in cells]
        if len(marks) < 2 or marks.count("1") != 1 or marks.count("0") != len(marks) - 1:
            return None
        names.append(list(columns)[marks.index("1")])
    return names


def read_table(
    path: Path, files: Sequence[str], classes: Sequence[str] = (), elsewhere: Collection[str] = ()
) -> Table:
    """Read the rows about `files`. A path through a folder named in `elsewhere` is not theirs."""
    text, index = read_text(path), _Files(files, elsewhere)
    forms = [_delimited(path, text, delimiter) for delimiter in ",;\t|" if delimiter in text]
    layouts = [(*_file_column(rows, index), rows) for rows in forms]
    if not any(merit[1] > _SAMPLED_ROWS / 4 for merit, *_ in layouts):  # slow on a long table
        rows = _spaced(text, index)
        layouts.append((*_file_column(rows, index), rows))
    _, column, rows = max(layouts, key=lambda layout: layout[0][:2])
    found = [(n, index.find(c[column]), c) for n, c in rows if c[column:] and len(c) > 1]
    own = [(number, file, cells) for number, file, cells in found if file is not None]
    if not own:
        return Table(path, [], len(rows))
    names = _class_names(path, _header(rows, index), [c for *_, c in own], column, classes)
    named = [(number, file, name) for (number, file, _), name in zip(own, names, strict=True)]
    return Table(path, named, len(rows) - len(own))


def read_labels(
    path: Path, files: Sequence[str], classes: Sequence[str], elsewhere: Collection[str] = ()
) -> tuple[list[int], int]:
    """Return the class index of each file, and the number of lines that name none of them."""
    table = read_table(path, files, classes, elsewhere)
    labels = table.labels(files, classes)
    if missing := [file for index, file in enumerate(files) if index not in labels]:
        raise UsageError(
            f"{path} has no class for {len(missing)} images, such as {missing[0]}. "
            "Add a line 'name class' for each, or a row to its table."
        )
    return [labels[index] for index in range(len(files))], table.unused
