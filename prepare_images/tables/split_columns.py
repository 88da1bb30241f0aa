"""The splits that a column gives. A column is no split, unless its title or its values say so.

A column may name each row's split, or number its fold. A switch is a column such as `is_valid`,
whose title names one split and whose cells say yes or no.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from common.data.names import fold_name
from common.errors import UsageError
from common.settings import TRUTH
from prepare_images.entries import Entry, Listing
from prepare_images.options import NO_COLUMN, Options
from prepare_images.split_names import find_split_in_name, parse_split_name

_WORD = r"(?P<split>train|val|test)(?:ing|id|idation)?"
_TITLE = re.compile(r"(data[ _-]?)?(split|subset|partition)([ _-]?name)?")
_SWITCH = re.compile(rf"(?:is[ _-]?|in[ _-]){_WORD}(?:[ _-]?(?:set|split))?")
_BARE_SWITCH = re.compile(_WORD)
_FOLD = re.compile(r"(k|cv)?[ _-]?fold([ _-]?(id|index))?")
_MAY_MEAN_SOUND = "valid"  # as a title, this may as well flag the images that are in order
_STRONGEST_FIRST = ("test", "val", "train")  # where a row's columns disagree


def is_bare_word(title: str) -> bool:
    """Whether a title is only a split's name, such as "train", which may also be a class."""
    return bool(_BARE_SWITCH.fullmatch(fold_name(title)))


def has_title(title: str) -> bool:
    """Whether a title is a usual one for splits, folds or a switch."""
    return any(pattern.fullmatch(fold_name(title)) for pattern in (_TITLE, _FOLD, _SWITCH))


def _are_yes_or_no(values: set[str]) -> bool:
    return all(fold_name(value) in TRUTH for value in values)


def may_hold_splits(title: str, cells: Sequence[str]) -> bool:
    """Whether a column's title or cells suggest that it gives splits.

    Under a title such as "train" or "is_valid", the cells must say yes or no. Any other column
    needs a title such as "split" or "fold", or cells that all name splits: train and another.
    """
    values = set(cells) - {""}
    if is_bare_word(title) or _SWITCH.fullmatch(fold_name(title)):
        return _are_yes_or_no(values)
    splits = set(map(parse_split_name, values))
    return has_title(title) or ("train" in splits and len(splits) > 1 and None not in splits)


def _read_value(value: str) -> str | None:
    """Return the split that a cell names, or None."""
    is_hold_out = re.sub("[ _-]", "", fold_name(value)) == "holdout"
    return "test" if is_hold_out else find_split_in_name(value)


def _read_folds(values: Sequence[str]) -> dict[str, str]:
    """Return a split for each fold: the first validates, and a negative one, such as -1, tests."""
    folds = [value for value in values if not value.startswith("-")]
    splits = dict.fromkeys(values, "test")
    splits.update(dict.fromkeys(folds, "train"))
    if folds:
        first_fold = min(folds, key=lambda value: (len(value), value))  # 2 comes before 10
        splits[first_fold] = "val"
    return splits


def _read_column(title: str, cells: Sequence[str]) -> dict[str, str]:
    """Return the split of each distinct value in a column."""
    values = sorted(set(cells) - {""})
    switch = _SWITCH.fullmatch(fold_name(title)) or _BARE_SWITCH.fullmatch(fold_name(title))
    if switch and _are_yes_or_no(set(values)):
        split_if_yes = switch["split"]
        split_if_no = "val" if split_if_yes == "train" else "train"
        return {value: split_if_yes if TRUTH[fold_name(value)] else split_if_no for value in values}
    splits = {value: _read_value(value) for value in values}
    if _FOLD.fullmatch(fold_name(title)) and not any(splits.values()):
        return _read_folds(values)
    if unknown := [value for value, split in splits.items() if not split]:
        raise UsageError(
            f"the column {title} has the value {unknown[0]!r}. Write train, val or test there, or "
            "pass --split-column none if it holds no splits."
        )
    return {value: str(split) for value, split in splits.items()}


def _choose_columns(columns: Mapping[str, Sequence[str]], named: str | None) -> list[str]:
    """Return the split columns: the one `named`, or the likely ones. Folds are the last resort."""
    if named and fold_name(named) == NO_COLUMN:
        return []
    if named:
        return [title for title in columns if fold_name(title) == fold_name(named)]
    titles = [
        title for title, cells in columns.items() if any(cells) and may_hold_splits(title, cells)
    ]
    # A lone column called "valid" may mean validation, or that an image is usable.
    if [fold_name(title) for title in titles] == [_MAY_MEAN_SOUND]:
        raise UsageError(
            f"the column {titles[0]} could mark the validation images, or the sound ones. Pass "
            f"--split-column {titles[0]} if it is a split, and --split-column none if it is not."
        )
    return [title for title in titles if not _FOLD.fullmatch(fold_name(title))] or titles


def read_splits(
    columns: Mapping[str, Sequence[str]], named: str | None
) -> tuple[list[str], list[str]]:
    """Return the titles of the columns that give splits, and each row's split or "".

    `named` is the value of --split-column. Both lists are empty if no column gives splits.
    """
    titles = _choose_columns(columns, named)
    splits_by_column = []
    for title in titles:
        split_of_value = _read_column(title, columns[title])
        splits_by_column.append([split_of_value.get(cell) for cell in columns[title]])
    splits = []
    for row in zip(*splits_by_column, strict=True):
        splits.append(next((split for split in _STRONGEST_FIRST if split in row), ""))
    return titles, splits


def collect_columns(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Return the entries' cells as columns, by title."""
    titles = dict.fromkeys(title for entry in entries for title in entry.columns)
    return {title: [entry.columns.get(title, "") for entry in entries] for title in titles}


def _reassign_scored_entries(listing: Listing, options: Options) -> None:
    """Correct the splits of the val and test entries, if their table's column names several.

    That happens when one table serves as both --train-labels and --val-labels. Each entry gets the
    split that its row states, and those that are neither val nor test are dropped.
    """
    for split in ("val", "test"):
        entries = listing.select(split)
        _, stated_splits = read_splits(collect_columns(entries), options.split_column)
        if len(set(stated_splits)) > 1:
            for entry, stated_split in zip(entries, stated_splits, strict=True):
                entry.split = stated_split if stated_split in ("val", "test") else ""
            listing.entries = [entry for entry in listing.entries if entry.split or entry.left_out]


def assign_splits(listing: Listing, options: Options) -> None:
    """Give the entries the splits that their tables or shards say.

    Entries that are listed as training images may thus move to val or test. They are changed in
    place, and the listing gets a note for the user.
    """
    _reassign_scored_entries(listing, options)
    entries = [entry for entry in listing.entries if entry.split == "train"]
    titles, splits = read_splits(collect_columns(entries), options.split_column)
    if not titles:
        if entries and options.split_column not in (None, NO_COLUMN):
            raise UsageError(f"--split-column {options.split_column} is no column of the labels.")
        return
    title = " and ".join(titles)
    if options.val_fraction is not None and "val" in splits:
        raise UsageError(f"--val-fraction has no effect beside the column {title}. Leave it out.")

    already_scored = {entry.file for entry in listing.select("val", "test")}
    repeats = set()  # the identities of entries whose file a scored split lists too
    for entry, split in zip(entries, splits, strict=True):
        entry.split = split
        if not split and not entry.left_out:
            entry.left_out = f"no split in the column {title}"
        if split != "train" and entry.file in already_scored:
            repeats.add(id(entry))
    listing.entries = [entry for entry in listing.entries if id(entry) not in repeats]
    counts = ", ".join(f"{count} {split or 'empty'}" for split, count in Counter(splits).items())
    listing.note(f"The column {title} gives the splits: {counts}", "--split-column")
