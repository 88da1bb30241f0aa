"""Choosing the column of a table that holds the labels, or a column for each class."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common.data.names import NameIndex, fold_name
from common.errors import UsageError
from common.images.class_lists import CLASS_TITLE
from prepare_images.options import Options
from prepare_images.tables import id_columns, label_cells, split_columns

Columns = Mapping[str, list[str]]  # by title; a column without one has its number, from 1

_ROW_TITLE = re.compile(r"id|index|unnamed: 0|#", re.IGNORECASE)
_TITLES_OF_TOOLS = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time")
_FRACTION = re.compile(r"[+-]?\d*\.\d*[1-9]\d*")
_YES, _NO, _UNCERTAIN = "1", "0", "-1"
_MARKS = {"1": _YES, "1.0": _YES, "0": _NO, "0.0": _NO, "": _NO, "-1": _UNCERTAIN}
_MARKS |= {"-1.0": _UNCERTAIN, "true": _YES, "false": _NO}
_TITLES_SHOWN = 5


class Labels(NamedTuple):
    titles: list[str]  # of the columns that they come from
    cells: list[str]  # for each row
    lists: list[list[str]] | None = None  # for each row, if each class has a column
    is_uncertain: Sequence[bool] = ()  # for each row, if such rows are to be left out


def _read_marks(cells: list[str]) -> list[str] | None:
    """Return the yes, no or uncertain of each cell, or None if the column holds anything else."""
    marks = {cell: _MARKS.get(cell.lower()) for cell in set(cells)}
    return None if None in marks.values() else [str(marks[cell]) for cell in cells]


def _from_marks(path: Path, columns: Columns, titles: list[str], options: Options) -> Labels:
    """Give each row the titles of the columns in which it has a 1."""
    by_title = {}
    for title in titles:
        if (marks := _read_marks(columns[title])) is None:
            raise UsageError(
                f"{path}: the column {title} holds more than 1, 0, -1 and blanks, so it cannot be "
                "one of several that --label-column names."
            )
        by_title[title] = marks
    rows = list(zip(*by_title.values(), strict=True))
    is_uncertain = [_UNCERTAIN in row for row in rows]
    if any(is_uncertain) and not options.uncertain_labels:
        title = next(title for title, marks in by_title.items() if _UNCERTAIN in marks)
        raise UsageError(
            f"{path} has -1 in {sum(is_uncertain)} rows, as in the column {title}. Pass "
            "--uncertain-labels no or yes to count it as 0 or 1, or leave-out to drop those images."
        )
    counted = (_YES, _UNCERTAIN) if options.uncertain_labels == "yes" else (_YES,)
    lists = [[t for t, mark in zip(titles, row, strict=True) if mark in counted] for row in rows]
    cells = list(map(label_cells.BETWEEN_LABELS.join, lists))
    return Labels(
        titles, cells, lists, is_uncertain if options.uncertain_labels == "leave-out" else ()
    )


def _is_one_hot(columns: Columns, titles: list[str]) -> bool:
    marks = [_read_marks(columns[title]) or [] for title in titles]
    return all(row.count(_YES) == 1 for row in zip(*marks, strict=False))


def _add_classes_named_like_splits(
    path: Path, columns: Columns, titles: list[str], options: Options
) -> list[str]:
    """Among columns of 0 and 1, one called "train" is a class if the rows need it to have one."""
    doubtful = [
        title
        for title in columns
        if split_columns.is_bare_word(title)
        and fold_name(title) != fold_name(options.split_column or "")
        and _read_marks(columns[title])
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


def _is_about_the_row(title: str, cells: list[str]) -> bool:
    # Under "animal" or "person", names and marks of 0 and 1 may be classes.
    has_digits = re.search(r"\d", "".join(cells)) and not _read_marks(cells)
    has_ids = id_columns.is_title(title) and has_digits
    return bool(has_ids or split_columns.may_hold_splits(title, cells) or title in _TITLES_OF_TOOLS)


def _find_untitled(columns: Columns, *, has_header: bool) -> list[str]:
    """Return the columns that could hold the classes, in a table that has no usual title for it."""
    titles = [title for title, cells in columns.items() if not _is_about_the_row(title, cells)]
    titles = [title for title in titles if any(columns[title])] or titles
    not_measured = [t for t in titles if not any(map(_FRACTION.fullmatch, columns[t]))]
    titles = not_measured or titles
    # A column that lacks a title in a header is pandas's index.
    of_content = [
        title
        for title in titles
        if not (has_header and (_ROW_TITLE.fullmatch(title) or title.startswith("#")))
    ]
    return of_content or [t for t in titles if len(set(columns[t])) < len(columns[t])]


def _choose_one(path: Path, columns: Columns, titles: list[str], classes: Sequence[str]) -> Labels:
    """Choose among columns. One of numbers may stand beside that of the names, if they agree."""
    known = NameIndex(classes)
    cleaned = {title: list(map(label_cells.clean, columns[title])) for title in titles}
    titles = [t for t in titles if None not in map(known.find, set(cleaned[t]))] or titles
    of_words = [title for title in titles if not all(map(str.isdecimal, cleaned[title]))]
    chosen = cleaned[(of_words or titles)[0]]
    have_other_names = len({tuple(cleaned[title]) for title in of_words or titles}) > 1
    disagree = any(
        len(set(zip(chosen, cleaned[t], strict=True))) > len(set(chosen)) for t in titles
    )
    if not (have_other_names or disagree):
        return Labels(titles, chosen)
    shown = ", ".join(repr(title.lstrip("#")) for title in titles[:_TITLES_SHOWN])
    message = f"{path}: the class could be in the columns {shown}. Name the one that holds each "
    message += "image's class with --label-column."
    with_marks = [title for title in titles if _read_marks(columns[title])]
    if len(with_marks) > 1:
        message += f" If each is a class, name them all: --label-column {','.join(with_marks)!r}."
    raise UsageError(message)


def choose(
    path: Path, columns: Columns, classes: Sequence[str], options: Options, *, has_header: bool
) -> Labels:
    """Return the rows' labels: by --label-column, by a usual title, or of the only candidate."""
    if options.label_column:
        named = options.label_column
        titles = _find_named(path, columns, f"#{named}" if f"#{named}" in columns else named)
        if len(titles) > 1:
            return _from_marks(path, columns, titles, options)
        return _choose_one(path, columns, titles, classes)
    titles = [title for title in columns if CLASS_TITLE.fullmatch(title)]
    if titles:
        return _choose_one(path, columns, titles, classes)
    titles = _find_untitled(columns, has_header=has_header)
    if not titles:
        raise UsageError(f"{path} has no column of classes. Add one, and head it 'label'.")
    if has_header and all(_read_marks(columns[title]) for title in titles):
        of_classes = _add_classes_named_like_splits(path, columns, titles, options)
        if len(of_classes) > 1:
            return _from_marks(path, columns, of_classes, options)
    return _choose_one(path, columns, titles, classes)
