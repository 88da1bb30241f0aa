"""Reading a user's table that gives each case its group, such as its patient."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from common.data.names import FileIndex, fold_name
from common.errors import UsageError
from common.files import read_text

_ID = r"[ _.-]?(u?id|no|nr|number|name|code|key)s?"
_GROUP_TITLES = (  # the widest kind of group first
    re.compile(rf"(patient|subject|participant|person|individual|donor|animal)({_ID})?|pid|mrn"),
    re.compile(rf"(case|lesion|specimen)({_ID})?"),
    re.compile(rf"(group|study|exam|series|session|scan|sequence|seq)(instance)?{_ID}"),
)
_OTHER_TITLES = re.compile(r"|labels?|class|target|category|split|subset|set|fold|index|unnamed: 0")

Column = Sequence[str]


def _read_columns(path: Path) -> list[Column]:
    """Return a table's columns, without the empty ones. Its commonest delimiter is used."""
    text = read_text(path)
    delimiter = max(",;\t", key=text.count)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter)
    stripped_rows = [[cell.strip() for cell in row] for row in rows if any(row)]
    columns = itertools.zip_longest(*stripped_rows, fillvalue="")
    return [column for column in columns if any(column)]


def _choose_title(path: Path, titles: Sequence[str], wanted: str | None) -> str:
    """Return the title of the column that holds the groups, and refuse an ambiguous table.

    It is the title that the user has `wanted`, else a usual one such as "patient", and else the
    only one that is left.
    """
    usual = [title for pattern in _GROUP_TITLES for title in titles if pattern.fullmatch(title)]
    if wanted:
        candidates = [title for title in titles if title == fold_name(wanted)]
    elif usual:
        candidates = usual[:1]
    else:
        candidates = [title for title in titles if not _OTHER_TITLES.fullmatch(title)] or [*titles]
    if len(candidates) != 1:
        raise UsageError(
            f"{path} needs a column of names and one of groups. Its others are "
            f"{', '.join(titles) or 'none'}: choose one as --group-by {path}:TITLE."
        )
    return candidates[0]


def _find_title_row(columns: Sequence[Column], first_case_row: int, wanted: str | None) -> int:
    """Return the row of the titles, or -1 if the table starts with a case.

    It is the row above the first case, unless an earlier one has the `wanted` title or a usual
    one. A table may begin with files that are no cases, such as images without masks.
    """
    for row in reversed(range(first_case_row)):
        cells = [fold_name(column[row]) for column in columns]
        is_usual = any(pattern.fullmatch(cell) for pattern in _GROUP_TITLES for cell in cells)
        has_title = fold_name(wanted) in cells if wanted else is_usual
        if has_title:
            return row
    return first_case_row - 1


def read_groups(path: Path, title: str | None, names: Sequence[str]) -> list[str]:
    """Return the group of each named case, or "" for a case that the table lacks.

    The column that names the most cases is taken for the names. `title` is that of the column of
    groups, if the user has given one.
    """
    columns = _read_columns(path)
    # `index.find` gives the position in `names` of the case that a cell names, or else None.
    index = FileIndex(names, with_extensions=False)

    def count_named_cases(column: Column) -> int:
        return len({index.find(cell) for cell in column} - {None})

    name_column = max(columns, key=count_named_cases, default=())
    case_of_row = [index.find(cell) for cell in name_column]
    first_row = next((row for row, case in enumerate(case_of_row) if case is not None), 0)
    title_row = _find_title_row(columns, first_row, title)
    # Without titles, columns go by their numbers.
    other_columns = {
        fold_name(column[title_row]) if first_row else str(number): column
        for number, column in enumerate(columns)
        if column is not name_column
    }
    group_column = other_columns[_choose_title(path, list(other_columns), title)]
    groups = [""] * len(names)
    for case, group in zip(case_of_row, group_column, strict=True):
        if case is None:
            continue
        if groups[case] and fold_name(groups[case]) != fold_name(group):
            raise UsageError(f"{path} puts {names[case]} in two groups. Keep one.")
        groups[case] = group
    return groups
