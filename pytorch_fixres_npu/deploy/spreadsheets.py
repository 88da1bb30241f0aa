"""CSV files that a spreadsheet opens with every name as it is written."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from common import files

# A formula, or what would become a number or a date, such as 007, 1E5 or 3-4.
_NOT_TEXT = re.compile(r"\s*[=+\-@'].*|0\d+|\d{12,}|[\d.]+e\d+|\d+([-/:.]\d+)+", re.I | re.S)


def _cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.fullmatch(value) else value


def check_place(path: Path, header: Sequence[str]) -> None:
    start = codecs.BOM_UTF8 + ",".join(header).encode() + b"\n"
    files.require_replaceable(path, lambda content: content.startswith(start))


def write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *(map(_cell, row) for row in rows)])
    # Without the mark, Excel reads UTF-8 in a local code page.
    files.write_bytes(path, text.getvalue().encode("utf-8-sig", errors="backslashreplace"))
