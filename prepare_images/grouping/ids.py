"""Groups that are known, and not guessed: the ids in a column, or those that --group-by gives."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common.data.names import FileIndex, fold_name
from common.errors import UsageError
from common.images.index.record import normalise_id
from prepare_images.tables import id_columns, text_tables

_TITLES_OF_NO_GROUP = re.compile(
    r"|labels?|class|target|category|split|subset|set|fold|index|unnamed: 0"
)
_TABLE = re.compile(r"(?P<path>.*\.(?:csv|tsv))(?::(?P<title>.+))?", re.IGNORECASE)


class Names(NamedTuple):
    """What is known of each image before it is read."""

    files: Sequence[str]  # below the data's folder
    paths: Sequence[str]  # below the split's folder, without the suffix
    classes: Sequence[str]  # the first label, or ""
    columns: Mapping[str, Sequence[str]]

    def strip_class_folders(self) -> list[str]:
        """Return the paths without their classes' folders."""
        pairs = zip(self.paths, self.classes, strict=True)
        # A slash is put in front for the search, so that the first folder can match too.
        return [f"/{path}".replace(f"/{name}/", "/", 1)[1:] for path, name in pairs]


class Groups(NamedTuple):
    keys: Sequence[str]  # for each image; "" where it has no group
    source: str  # completes "Groups: 12, by ..."


def _normalise(cells: Sequence[str]) -> list[str]:
    """Return each cell's id in one spelling, or "" where it has none."""
    keys = {cell: normalise_id(cell) for cell in set(cells)}
    return [keys[cell] for cell in cells]


def _find_id_titles(titles: Collection[str]) -> list[str]:
    """Return the titles that are usual for ids, with a patient's before a case's or a study's."""
    id_titles = []
    for pattern in id_columns.TITLES:
        id_titles += [title for title in titles if pattern.fullmatch(title.lower())]
    return id_titles


def _choose_column(path: Path, columns: Mapping[str, list[str]], title: str | None) -> list[str]:
    """Return the cells of the column that holds the groups, in the table at `path`.

    That is the column `title` if one is given, else one with a usual title for ids, else the only
    column that could hold groups.
    """
    if title:
        titles = [fold_name(title)]
    elif id_titles := _find_id_titles(columns):
        titles = id_titles[:1]
    else:
        titles = [name for name in columns if not _TITLES_OF_NO_GROUP.fullmatch(name)]
    if not titles:
        titles = list(columns)
    if len(titles) != 1 or titles[0] not in columns:
        raise UsageError(
            f"{path} needs a column of names and one of groups. Its others are "
            f"{', '.join(columns) or 'none'}: choose one as --group-by {path}:TITLE."
        )
    return columns[titles[0]]


def _read_table(path: Path, title: str | None, names: Names) -> list[str | None]:
    """Return each image's cell in a table of groups, or None if it has no row.

    `title` names the column of the groups, if the user has named one.
    """
    files = FileIndex(names.files)
    table = text_tables.read(path, files)
    lines = [line.cells for line in table.lines if len(line.cells) > table.file_column]
    positions = [files.find(cells[table.file_column]) for cells in lines]
    first_row = next((row for row, position in enumerate(positions) if position is not None), 0)
    header = table.header
    if not header and first_row:  # the titles are just above the first image's line
        header = lines[first_row - 1]
    columns = {}
    for number in range(max(map(len, lines), default=0)):
        cells = [line[number] if number < len(line) else "" for line in lines]
        if number != table.file_column and any(cells):
            column_title = fold_name(header[number]) if number < len(header) else str(number + 1)
            columns[column_title] = cells
    groups: list[str | None] = [None] * len(names.files)
    for position, cell in zip(positions, _choose_column(path, columns, title), strict=True):
        if position is None:
            continue
        earlier_cell = groups[position]
        if earlier_cell and normalise_id(earlier_cell) != normalise_id(cell):
            raise UsageError(f"{path} puts {names.files[position]} in two groups. Keep one.")
        groups[position] = cell or None
    return groups


def _match_pattern(rule: str, names: Names) -> list[str | None]:
    """Return what a regular expression, or its first group, finds in each path, or None."""
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise UsageError(f"--group-by is not a regular expression: {error}.") from error
    groups: list[str | None] = []
    for short_path, path in zip(names.strip_class_folders(), names.paths, strict=True):
        match = pattern.search(short_path) or pattern.search(path)
        if match is None:
            groups.append(None)
            continue
        key = match[1] if match.lastindex else match[0]
        groups.append(key or None)
    return groups


def follow_rule(rule: str, names: Names, *, must_cover_all: bool) -> Groups:
    """Return the groups that `rule`, a value of --group-by, gives the images.

    The rule is a table's path, a column's title or a regular expression. With `must_cover_all`, an
    image for which it finds no group is an error.
    """
    titles = [title for title in names.columns if fold_name(title) == fold_name(rule)]
    cells: Sequence[str | None]
    if table := _TABLE.fullmatch(rule):
        path = Path(table["path"]).expanduser()
        cells = _read_table(path, table["title"], names)
        source = path.name
    elif titles and any(names.columns[titles[0]]):
        cells = names.columns[titles[0]]
        source = f"the column {titles[0]}"
    else:
        cells = _match_pattern(rule, names)
        source = f"'{rule}'"
    missed = [file for file, cell in zip(names.files, cells, strict=True) if cell is None]
    if missed and must_cover_all:
        raise UsageError(
            f"--group-by finds no group for {missed[0]} ({len(missed)} in all). Give a column's "
            "title, a table with a row for each, or a pattern such as '^[^_]+'."
        )
    return Groups(_normalise([cell or "" for cell in cells]), source)


def find_in_columns(names: Names) -> Groups | None:
    """Return the groups of a column whose title is usual for ids, or None if there is none.

    Columns that put several images into one group win, and among those the one with the widest kind
    of group: patients before cases, and cases before studies.
    """
    candidates = []
    for title in _find_id_titles(names.columns):
        keys = _normalise(names.columns[title])
        if id_columns.holds_ids(title, set(keys) - {""}):
            candidates.append(Groups(keys, f"the column {title}"))
    for groups in candidates:
        if joins_any_images(groups):
            return groups
    # Ids that join nothing yet still tell whose a later image is.
    return candidates[0] if candidates else None


def joins_any_images(groups: Groups) -> bool:
    """Whether any two images have the same key."""
    keys = list(filter(None, groups.keys))
    return len(set(keys)) < len(keys)
