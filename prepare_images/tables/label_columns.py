"""Choosing the column of a table that holds the labels, or a column for each class.

A column for one class holds indicators: 1 for yes, 0 or a blank for no, and -1 for uncertain.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common.data.names import NameIndex, fold_name
from common.errors import UsageError
from common.images.class_lists import CLASS_TITLE
from prepare_images.options import Options
from prepare_images.tables import id_columns, label_cells, split_columns

Columns = Mapping[str, list[str]]  # by title; a column without one is called #1, #2 and so on

_ROW_TITLE = re.compile(r"id|index|unnamed: 0|#", re.IGNORECASE)
_TITLES_OF_TOOLS = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time")
_FRACTION = re.compile(r"[+-]?\d*\.\d*[1-9]\d*")
_YES = "1"
_NO = "0"
_UNCERTAIN = "-1"
_INDICATORS = {
    **dict.fromkeys(("1", "1.0", "true"), _YES),
    **dict.fromkeys(("0", "0.0", "false", ""), _NO),
    **dict.fromkeys(("-1", "-1.0"), _UNCERTAIN),
}
_TITLES_SHOWN = 5


class Labels(NamedTuple):
    titles: list[str]  # of the columns that they come from
    cells: list[str]  # for each row
    lists: list[list[str]] | None = None  # for each row, if each class has a column
    is_uncertain: Sequence[bool] = ()  # for each row, if such rows are to be left out


def _read_indicators(cells: list[str]) -> list[str] | None:
    """Return the yes, no or uncertain of each cell, or None if the column holds anything else."""
    indicators = {cell: _INDICATORS.get(cell.lower()) for cell in set(cells)}
    return None if None in indicators.values() else [str(indicators[cell]) for cell in cells]


def _read_class_columns(
    path: Path, columns: Columns, titles: list[str], options: Options
) -> Labels:
    """Give each row the titles of the columns in which it has a 1."""
    by_title = {}
    for title in titles:
        indicators = _read_indicators(columns[title])
        if indicators is None:
            raise UsageError(
                f"{path}: the column {title} holds more than 1, 0, -1 and blanks, so it cannot be "
                "one of several that --label-column names."
            )
        by_title[title] = indicators
    rows = list(zip(*by_title.values(), strict=True))
    is_uncertain = [_UNCERTAIN in row for row in rows]
    if any(is_uncertain) and not options.uncertain_labels:
        title = next(title for title, indicators in by_title.items() if _UNCERTAIN in indicators)
        raise UsageError(
            f"{path} has -1 in {sum(is_uncertain)} rows, as in the column {title}. Pass "
            "--uncertain-labels no or yes to count it as 0 or 1, or leave-out to drop those images."
        )
    # The indicators that give a row the column's class.
    counted = (_YES, _UNCERTAIN) if options.uncertain_labels == "yes" else (_YES,)
    lists = []
    for row in rows:
        lists.append([title for title, value in zip(titles, row, strict=True) if value in counted])
    cells = list(map(label_cells.BETWEEN_LABELS.join, lists))
    if options.uncertain_labels == "leave-out":
        return Labels(titles, cells, lists, is_uncertain)
    return Labels(titles, cells, lists)


def _is_one_hot(columns: Columns, titles: list[str]) -> bool:
    """Whether each row has exactly one 1 in these columns."""
    indicators = [_read_indicators(columns[title]) or [] for title in titles]
    return all(row.count(_YES) == 1 for row in zip(*indicators, strict=False))


def _add_classes_named_like_splits(
    path: Path, columns: Columns, titles: list[str], options: Options
) -> list[str]:
    """Return the titles of the classes' columns, with those such as "train" that are classes too.

    Such a column of 0 and 1 is a class if each row then has exactly one, and a split if each row
    has exactly one without it. Otherwise the user must decide.
    """
    doubtful = [
        title
        for title in columns
        if split_columns.is_bare_word(title)
        and fold_name(title) != fold_name(options.split_column or "")
        and _read_indicators(columns[title])
    ]
    with_doubtful = [title for title in columns if title in (*titles, *doubtful)]
    if not doubtful or options.split_column or _is_one_hot(columns, with_doubtful):
        return with_doubtful
    if _is_one_hot(columns, titles):
        return titles
    raise UsageError(
        f"{path}: the column {doubtful[0]} could be a class or a split. Pass --split-column none "
        f"if it is a class, and --split-column {doubtful[0]} if it is a split."
    )


def _find_named(path: Path, columns: Columns, named: str) -> list[str]:
    """Return the titles that --label-column gives: one, or several with commas between."""
    by_folded = {fold_name(title): title for title in columns}
    wanted = [named] if fold_name(named) in by_folded else named.split(",")
    for title in wanted:
        if fold_name(title) not in by_folded:
            raise UsageError(f"{path} has no column {title.strip()}, only {', '.join(columns)}.")
    return list(dict.fromkeys(by_folded[fold_name(title)] for title in wanted))


def _is_metadata(title: str, cells: list[str]) -> bool:
    """Whether a column holds ids, splits or a labelling tool's notes, and so no classes."""
    # Under "animal" or "person", names and indicators may be classes.
    has_digits = re.search(r"\d", "".join(cells)) and not _read_indicators(cells)
    has_ids = id_columns.is_title(title) and has_digits
    return bool(has_ids or split_columns.may_hold_splits(title, cells) or title in _TITLES_OF_TOOLS)


def _prefer(titles: list[str], is_preferred: Callable[[str], bool]) -> list[str]:
    """Return the titles that pass a test, or all of them if none does."""
    preferred = [title for title in titles if is_preferred(title)]
    return preferred or titles


def _is_row_number(title: str) -> bool:
    """Whether a header's title is that of row numbers. pandas leaves its index without one."""
    return bool(_ROW_TITLE.fullmatch(title)) or title.startswith("#")


def _find_untitled(columns: Columns, *, has_header: bool) -> list[str]:
    """Return the titles of the columns that could hold the classes, judged by their content.

    This is for a table in which no column has a usual title such as "label". Metadata and row
    numbers are ruled out. So are empty columns and those with fractions, if any others remain.
    """
    titles = [title for title, cells in columns.items() if not _is_metadata(title, cells)]
    titles = _prefer(titles, lambda title: any(columns[title]))
    titles = _prefer(titles, lambda title: not any(map(_FRACTION.fullmatch, columns[title])))
    if not has_header:
        return titles
    without_row_numbers = [title for title in titles if not _is_row_number(title)]
    if without_row_numbers:
        return without_row_numbers
    # A column whose values repeat does not number the rows, whatever its title.
    return [title for title in titles if len(set(columns[title])) < len(columns[title])]


def _choose_one(path: Path, columns: Columns, titles: list[str], classes: Sequence[str]) -> Labels:
    """Return the labels of the candidate columns, which must all say the same.

    Columns of known `classes` win. One of numbers may stand beside that of the names.
    """
    known = NameIndex(classes)
    cleaned = {title: list(map(label_cells.clean, columns[title])) for title in titles}
    titles = _prefer(titles, lambda title: None not in map(known.find, set(cleaned[title])))
    with_names = _prefer(titles, lambda title: not all(map(str.isdecimal, cleaned[title])))
    chosen = cleaned[with_names[0]]
    have_same_names = all(cleaned[title] == chosen for title in with_names)
    # Another column agrees if it has a single value for each of the chosen one's classes.
    class_count = len(set(chosen))
    all_agree = all(
        len(set(zip(chosen, cleaned[title], strict=True))) == class_count for title in titles
    )
    if have_same_names and all_agree:
        return Labels(titles, chosen)

    shown = ", ".join(repr(title.lstrip("#")) for title in titles[:_TITLES_SHOWN])
    message = (
        f"{path}: the class could be in the columns {shown}. Name the one that holds each "
        "image's class with --label-column."
    )
    class_titles = [title for title in titles if _read_indicators(columns[title])]
    if len(class_titles) > 1:
        message += f" If each is a class, name them all: --label-column {','.join(class_titles)!r}."
    raise UsageError(message)


def choose(
    path: Path, columns: Columns, classes: Sequence[str], options: Options, *, has_header: bool
) -> Labels:
    """Return the rows' labels: by --label-column, by a usual title, or of the only candidate."""
    if options.label_column:
        named = options.label_column
        if f"#{named}" in columns:  # the number of a column that has no title
            named = f"#{named}"
        titles = _find_named(path, columns, named)
        if len(titles) > 1:
            return _read_class_columns(path, columns, titles, options)
        return _choose_one(path, columns, titles, classes)
    titles = [title for title in columns if CLASS_TITLE.fullmatch(title)]
    if titles:
        return _choose_one(path, columns, titles, classes)
    titles = _find_untitled(columns, has_header=has_header)
    if not titles:
        raise UsageError(f"{path} has no column of classes. Add one, and head it 'label'.")
    if has_header and all(_read_indicators(columns[title]) for title in titles):
        class_titles = _add_classes_named_like_splits(path, columns, titles, options)
        if len(class_titles) > 1:
            return _read_class_columns(path, columns, class_titles, options)
    return _choose_one(path, columns, titles, classes)
