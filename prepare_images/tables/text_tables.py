"""From a table's file to rows of cells, with the column that names the images.

`files.find` returns the position of the image that a cell names, or None.
"""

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
_FEWEST_LINES_PER_CLASS = 4  # on average; with fewer, the numbers are a measurement
_ENOUGH_FILES = _SAMPLED_LINES // 4  # if a delimiter finds more, spaces are not tried


class Line(NamedTuple):
    number: int
    cells: list[str]


class Table(NamedTuple):
    lines: list[Line]
    header: list[str]
    file_column: int


class _Rating(NamedTuple):
    """How well a column names the files. Row numbers may match too, so suffixes count most."""

    files_with_suffix: int
    files: int
    has_usual_title: bool


def _split_at(delimiter: str, path: Path, text: str) -> list[Line]:
    """Read the text as CSV with this delimiter, and return the lines that are not blank."""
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
    """Cut a line into a file's name and the rest, or return it whole if it names no file.

    Both a name and a class may hold spaces, so the longest start that is a file counts.
    """
    for gap in reversed(list(_GAP.finditer(line[:_LONGEST_NAME]))):
        if files.find(line[: gap.start()]) is not None:
            return [line[: gap.start()], line[gap.end() :]]
    return [line]


def _is_measurement(words: list[str]) -> bool:
    """Whether a column's words are measurements, such as probabilities or ages.

    They are if all are numbers, and have fractions or too many values to be classes like "grade 2".
    """
    matches = [_NUMBER.fullmatch(word) for word in words]
    if not all(matches):
        return False
    has_fractions = any(match and match["fraction"] for match in matches)
    most_classes = max(_MOST_NUMBERED_CLASSES, len(words) / _FEWEST_LINES_PER_CLASS)
    return has_fractions or len(set(words)) > most_classes


def _cut_off_measurements(word_lists: list[list[str]]) -> list[list[str]]:
    """Turn each line's words after the file into cells.

    Measurements at the start and at the end get a cell each. The words between them are one class.
    """

    def holds_measurements(column: int) -> bool:
        return _is_measurement([words[column] for words in word_lists])

    most_measurements = min(map(len, word_lists)) - 1  # one word must be left for the class
    leading = 0
    while leading < most_measurements and holds_measurements(leading):
        leading += 1
    trailing = 0
    while leading + trailing < most_measurements and holds_measurements(-1 - trailing):
        trailing += 1
    rows = []
    for words in word_lists:
        end = len(words) - trailing
        rows.append([*words[:leading], " ".join(words[leading:end]), *words[end:]])
    return rows


def _split_at_spaces(text: str, files: FileIndex) -> list[Line]:
    """Cut the lines of a table such as `NAME CLASS`, whose cells are parted by spaces.

    A class may hold spaces too. So the words after the file's name become several cells only if a
    header has a title for each, or if some of them are measurements.
    """
    stripped = enumerate(map(str.strip, text.split("\n")), start=1)
    lines = [Line(number, _cut_after_file(line, files)) for number, line in stripped if line]
    named = [line for line in lines if len(line.cells) > 1]
    if not named:
        return lines
    word_lists = [line.cells[1].split() for line in named]
    # A first line that names no file is still uncut, and may be the header.
    titles = lines[0].cells[0].split() if len(lines[0].cells) == 1 else []
    if len(titles) > 2 and all(len(words) == len(titles) - 1 for words in word_lists):
        lines[0].cells[:] = titles
    else:
        word_lists = _cut_off_measurements(word_lists)
    for line, cells in zip(named, word_lists, strict=True):
        line.cells[1:] = cells
    return lines


def _find_header(lines: list[Line], files: FileIndex) -> list[str]:
    """Return the cells of the header, or [] if the table has none.

    It is the last line near the top that has a usual title, such as "label", and names no file.
    """
    for _, cells in reversed(lines[:_LINES_BEFORE_THE_HEADER]):
        is_titled = any(
            CLASS_TITLE.fullmatch(cell) or _FILE_TITLE.fullmatch(cell) for cell in cells
        )
        names_a_file = any(files.find(cell) is not None for cell in cells if "." in cell)
        if is_titled and len(cells) > 1 and not names_a_file:
            return cells
    return []


def _find_file_column(lines: list[Line], files: FileIndex) -> tuple[_Rating, Table]:
    """Return the rating of the column that names the files best, and the table with that column."""
    header = _find_header(lines, files)
    step = 1 + len(lines) // _SAMPLED_LINES
    sample = [cells for _, cells in lines[::step] if len(cells) > 1]
    best_rating = _Rating(0, 0, has_usual_title=False)
    best_column = 0
    for column in range(min(max(map(len, sample), default=0), _MOST_COLUMNS)):
        title = header[column] if column < len(header) else ""
        if CLASS_TITLE.fullmatch(title):
            continue
        # The cells that name a file, by that file's position. Those that name none fall under None.
        names = {
            files.find(cells[column]): cells[column] for cells in sample if column < len(cells)
        }
        names.pop(None, None)
        rating = _Rating(
            files_with_suffix=len([name for name in names.values() if "." in name]),
            files=len(names),
            has_usual_title=bool(names and _FILE_TITLE.fullmatch(title)),
        )
        if rating > best_rating:
            best_rating = rating
            best_column = column
    return best_rating, Table(lines, header, best_column)


def read(path: Path, files: FileIndex) -> Table:
    """Read a table, and find its header and the column that names the `files`.

    A text file is cut at each possible delimiter, and the result that names most files wins.
    """
    if path.suffix.lower() in records.SUFFIXES:
        lines = [Line(number, cells) for number, cells in enumerate(records.read(path))]
        _, table = _find_file_column(lines, files)
        return table
    text = read_text(path)
    forms = [_split_at(delimiter, path, text) for delimiter in _DELIMITERS if delimiter in text]
    rated = [_find_file_column(lines, files) for lines in forms]
    if not any(rating.files > _ENOUGH_FILES for rating, _ in rated):  # slow on a long table
        rated.append(_find_file_column(_split_at_spaces(text, files), files))
    _, table = max(rated, key=lambda pair: (pair[0].files_with_suffix, pair[0].files))
    return table
