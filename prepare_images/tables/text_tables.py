"""From a table's file to rows of cells, with the column that names the images."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from common import csv_files
from common.data.names import FileIndex
from common.errors import UsageError
from common.files import read_text
from common.images.class_lists import CLASS_TITLE
from prepare_images.tables import records

_DELIMITERS = ",;\t|"
_GAP = re.compile(r"\s*[,;]\s*|\s+")
_FILE_TITLE = re.compile(r"(image|img|file|photo)s?[ _-]?(id|name|path)?|path|name|id", re.I)
_NUMBER = re.compile(r"[+-]?\d+(?P<fraction>\.\d*[1-9]\d*)?(\.0+)?")
_SAMPLED_LINES = 1000  # of a long table, to choose its delimiter and its column of files
_LINES_BEFORE_THE_HEADER = 10
_LONGEST_NAME = 300
_MOST_COLUMNS = 100
_MOST_NUMBERED_CLASSES = 10  # a number with more values than this may be a measurement


class Line(NamedTuple):
    number: int
    cells: list[str]


class Table(NamedTuple):
    lines: list[Line]
    header: list[str]
    file_column: int


class _Merit(NamedTuple):
    """How well a column names the files. Row numbers may match too, so suffixes count most."""

    files_with_suffix: int
    files: int
    has_usual_title: bool


def _split_at(delimiter: str, path: Path, text: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [
            Line(reader.line_num, [csv_files.unprotect(cell.strip()) for cell in cells])
            for cells in reader
        ]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    return [line for line in lines if any(line.cells)]


def _cut_after_file(line: str, files: FileIndex) -> list[str]:
    """Both a name and a class may hold spaces, so take the longest start that is a file."""
    for gap in reversed(list(_GAP.finditer(line[:_LONGEST_NAME]))):
        if files.find(line[: gap.start()]) is not None:
            return [line[: gap.start()], line[gap.end() :]]
    return [line]


def _is_measurement(words: list[str]) -> bool:
    """Tell numbers such as a probability or an age from those in classes such as "grade 2"."""
    matches = [_NUMBER.fullmatch(word) for word in words]
    if not all(matches):
        return False
    has_fractions = any(match and match["fraction"] for match in matches)
    return has_fractions or len(set(words)) > max(_MOST_NUMBERED_CLASSES, len(words) / 4)


def _cut_off_measurements(rests: list[list[str]]) -> list[list[str]]:
    """Return each line's cells, given its words after the file. Other words stay one cell."""
    shortest = min(map(len, rests))
    leading = 0
    while leading < shortest - 1 and _is_measurement([words[leading] for words in rests]):
        leading += 1
    trailing = 0
    while leading + trailing < shortest - 1 and _is_measurement([w[-1 - trailing] for w in rests]):
        trailing += 1
    cut = []
    for words in rests:
        end = len(words) - trailing
        cut.append([*words[:leading], " ".join(words[leading:end]), *words[end:]])
    return cut


def _split_at_spaces(text: str, files: FileIndex) -> list[Line]:
    """Split lines such as `name class`. More columns need a header, or must be measurements."""
    stripped = enumerate(map(str.strip, text.split("\n")), start=1)
    lines = [Line(number, _cut_after_file(line, files)) for number, line in stripped if line]
    named = [line for line in lines if len(line.cells) > 1]
    if not named:
        return lines
    rests = [line.cells[1].split() for line in named]
    titles = lines[0].cells[0].split() if len(lines[0].cells) == 1 else []
    if len(titles) > 2 and all(len(words) == len(titles) - 1 for words in rests):
        lines[0].cells[:] = titles
    else:
        rests = _cut_off_measurements(rests)
    for line, cells in zip(named, rests, strict=True):
        line.cells[1:] = cells
    return lines


def _find_header(lines: list[Line], files: FileIndex) -> list[str]:
    """Return the titles: the last of the first lines that has a usual one and names no file."""
    for _, cells in reversed(lines[:_LINES_BEFORE_THE_HEADER]):
        is_titled = any(CLASS_TITLE.fullmatch(c) or _FILE_TITLE.fullmatch(c) for c in cells)
        names_a_file = any(files.find(cell) is not None for cell in cells if "." in cell)
        if is_titled and len(cells) > 1 and not names_a_file:
            return cells
    return []


def _find_file_column(lines: list[Line], files: FileIndex) -> tuple[_Merit, Table]:
    header = _find_header(lines, files)
    step = 1 + len(lines) // _SAMPLED_LINES
    sample = [cells for _, cells in lines[::step] if len(cells) > 1]
    best_merit = _Merit(0, 0, has_usual_title=False)
    best_column = 0
    for column in range(min(max(map(len, sample), default=0), _MOST_COLUMNS)):
        title = header[column] if column < len(header) else ""
        if CLASS_TITLE.fullmatch(title):
            continue
        names = {
            files.find(cells[column]): cells[column] for cells in sample if column < len(cells)
        }
        names.pop(None, None)
        with_suffix = sum("." in name for name in names.values())
        merit = _Merit(with_suffix, len(names), bool(names and _FILE_TITLE.fullmatch(title)))
        if merit > best_merit:
            best_merit = merit
            best_column = column
    return best_merit, Table(lines, header, best_column)


def read(path: Path, files: FileIndex) -> Table:
    """Return the table in the form in which it names most of the files."""
    if path.suffix.lower() in records.SUFFIXES:
        lines = [Line(number, cells) for number, cells in enumerate(records.read(path))]
        return _find_file_column(lines, files)[1]
    text = read_text(path)
    forms = [_split_at(delimiter, path, text) for delimiter in _DELIMITERS if delimiter in text]
    rated = [_find_file_column(lines, files) for lines in forms]
    if not any(merit.files > _SAMPLED_LINES / 4 for merit, _ in rated):  # slow on a long table
        rated.append(_find_file_column(_split_at_spaces(text, files), files))
    return max(rated, key=lambda pair: pair[0][:2])[1]
