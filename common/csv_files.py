"""CSV files in which every name stays text, for a spreadsheet and for a CSV reader.

A cell that is a `str` is a name, so pass numbers as numbers. A name that a spreadsheet would run
or convert gets an apostrophe before it. A byte that is not UTF-8 is spelt as Python spells it.
"""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from common import files
from common.errors import UsageError

Cell = str | int | float | bool | None

_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DATE_PARTS = r"[\d\s,./:-]"
_NUMBER_PARTS = r"[\d\s,./:()%$€£¥+-]"
# A spreadsheet saves a short whole number as it found it, so classes 0, 1, 2 need no apostrophe.
_PLAIN_INTEGER = r"(?:0|[1-9][0-9]{0,10})\Z"
_NOT_TEXT = re.compile(
    rf"""(?!{_PLAIN_INTEGER})(?:
        \s.* | .*\s                                       # readers drop spaces at the ends
        | [=+\-@'\uff1d\uff0b\uff0d\uff20].*              # a formula, also in full width
        | (?=\D*\d){_NUMBER_PARTS}++ (?:[et]{_NUMBER_PARTS}++z? | [ap]m?)?  # 007, 3-4, 1E5, 2 pm
        | (?={_DATE_PARTS}*+{_MONTH}{_DATE_PARTS}*+\Z) \D*\d.*              # MARCH1, 2-Sep
        | true | false | wahr | falsch | vrai | faux | verdadero | falso | vero
        | \#(?:n/a | name\? | [a-z/0]+!)                  # an error value
    )""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
# A lone surrogate stands for a byte that is not UTF-8. A backslash is escaped only where it could
# be taken for the start of an escape.
_ESCAPE_CODE = "u(d[89a-f][0-9a-f]{2}|005c)"
_TO_ESCAPE = re.compile(rf"[\ud800-\udfff]|\\(?={_ESCAPE_CODE})")
_ESCAPE = re.compile(rf"\\{_ESCAPE_CODE}")
_DELIMITERS = ",;\t"
_NEEDS_QUOTES = re.compile(f'[{_DELIMITERS}"\r\n]')


def protect(name: str) -> str:
    """Return the text to put in a cell, so that a spreadsheet leaves the name as it is.

    Bytes that are not UTF-8 are escaped. A name that looks like a formula, a number or a date gets
    an apostrophe before it.
    """
    if "\\" in name or not name.isascii():
        name = _TO_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", name)
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name


def unprotect(cell: str) -> str:
    """Return the name in a cell: the inverse of `protect`. A name typed by hand stays as it is."""
    if cell.startswith("'") and _NOT_TEXT.fullmatch(cell[1:]):
        cell = cell[1:]
    if "\\" in cell:
        cell = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell)
    return cell


@functools.lru_cache(maxsize=1 << 16)  # labels and splits repeat in every row
def _format_name(name: str) -> str:
    """Return a name as it stands in the file: protected, and in quotes if it needs them.

    The csv module's writer is not used, since it leaves a carriage return unquoted unless the rows
    end in one.
    """
    cell = protect(name)
    if _NEEDS_QUOTES.search(cell):
        return '"' + cell.replace('"', '""') + '"'
    return cell


def _format_cell(value: Cell) -> str:
    if isinstance(value, str):
        return _format_name(value)
    return "" if value is None else str(value)


def _format_row(row: Sequence[Cell]) -> str:
    line = ",".join(map(_format_cell, row))
    if not line:  # a reader would skip an empty line, so the one empty cell is quoted
        line = '""'
    return line + "\n"


def encode(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes:
    """Return a CSV file's content. None is an empty cell.

    It starts with a byte-order mark, without which Excel reads UTF-8 in a local code page.
    """
    return "".join(map(_format_row, itertools.chain([header], rows))).encode("utf-8-sig")


def read(path: Path) -> list[list[str]]:
    """Return the header and the rows of a file of `encode`, with every name as it was given.

    A spreadsheet may have saved it again, with semicolons or tabs, other line ends, or as UTF-16.
    """
    text = files.read_text(path, keep_line_ends=True)
    header = re.split("[\r\n]", text, maxsplit=1)[0]
    delimiter = max(_DELIMITERS, key=header.count)
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [row for row in reader if row]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    if "'" not in text and "\\" not in text:  # no cell is protected
        return rows
    return [list(map(unprotect, row)) for row in rows]
