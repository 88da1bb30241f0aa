"""Tables of cases and labels as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name such as =A1 as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell


def encode(header: Sequence[str], rows: Iterable[Sequence[str]]) -> bytes:
    """Each row starts with the names of a case and a label."""
    text = io.StringIO()
    body = ([*map(_as_text, row[:2]), *row[2:]] for row in rows)
    csv.writer(text, lineterminator="\n").writerows([header, *body])
    return text.getvalue().encode(errors="backslashreplace")
