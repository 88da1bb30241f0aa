"""The splits that a column gives. A column is no split, unless its title or its values say so."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from common.data.names import fold_name
from common.errors import UsageError
from common.settings import TRUTH
from prepare_images.entries import Entry, Listing
from prepare_images.options import NO_COLUMN, Options
from prepare_images.split_names import split_called, split_mentioned_in

_WORD = r"(?P<split>train|val|test)(?:ing|id|idation)?"
_TITLE = re.compile(r"(data[ _-]?)?(split|subset|partition)([ _-]?name)?")
_SWITCH = re.compile(rf"(?:is[ _-]?|in[ _-]){_WORD}(?:[ _-]?(?:set|split))?")
_BARE_SWITCH = re.compile(_WORD)
_FOLD = re.compile(r"(k|cv)?[ _-]?fold([ _-]?(id|index))?")
_MAY_MEAN_SOUND = "valid"  # as a title, this may as well flag the images that are in order
_STRONGEST_FIRST = ("test", "val", "train")


def is_bare_word(title: str) -> bool:
    return bool(_BARE_SWITCH.fullmatch(fold_name(title)))


def has_title(title: str) -> bool:
    return any(pattern.fullmatch(fold_name(title)) for pattern in (_TITLE, _FOLD, _SWITCH))


def _are_yes_or_no(values: set[str]) -> bool:
    return all(fold_name(value) in TRUTH for value in values)


def may_hold_splits(title: str, cells: Sequence[str]) -> bool:
    """Whether a column has a usual title, or holds nothing but the names of splits."""
    values = set(cells) - {""}
    if is_bare_word(title) or _SWITCH.fullmatch(fold_name(title)):
        return _are_yes_or_no(values)
    splits = set(map(split_called, values))
    return has_title(title) or ("train" in splits and len(splits) > 1 and None not in splits)


def _read_value(value: str) -> str | None:
    is_hold_out = re.sub("[ _-]", "", fold_name(value)) == "holdout"
    return "test" if is_hold_out else split_mentioned_in(value)


def _read_column(title: str, cells: Sequence[str]) -> dict[str, str]:
    """Return the split of each value."""
    values = sorted(set(cells) - {""})
    switch = _SWITCH.fullmatch(fold_name(title)) or _BARE_SWITCH.fullmatch(fold_name(title))
    if switch and _are_yes_or_no(set(values)):
        otherwise = "val" if switch["split"] == "train" else "train"
        splits = {
            value: switch["split"] if TRUTH[fold_name(value)] else otherwise for value in values
        }
        return splits
    named = {value: _read_value(value) for value in values}
    if _FOLD.fullmatch(fold_name(title)) and not any(named.values()):
        folds = [value for value in values if not value.startswith("-")]  # -1 marks a test row
        first = min(folds, key=lambda value: (len(value), value), default=None)
        return {v: "val" if v == first else "train" if v in folds else "test" for v in values}
    if unknown := [value for value, split in named.items() if not split]:
        raise UsageError(
            f"the column {title} has the value {unknown[0]!r}. Write train, val or test there, or "
            "pass --split-column none if it holds no splits."
        )
    return {value: str(split) for value, split in named.items()}


def _choose_columns(columns: Mapping[str, Sequence[str]], named: str | None) -> list[str]:
    if named:
        return [title for title in columns if fold_name(title) == fold_name(named) != NO_COLUMN]
    titles = [t for t, cells in columns.items() if any(cells) and may_hold_splits(t, cells)]
    if [fold_name(title) for title in titles] == [_MAY_MEAN_SOUND]:
        raise UsageError(
            f"the column {titles[0]} could mark the validation images, or the sound ones. Pass "
            f"--split-column {titles[0]} if it is a split, and --split-column none if it is not."
        )
    return [title for title in titles if not _FOLD.fullmatch(fold_name(title))] or titles


def read_splits(
    columns: Mapping[str, Sequence[str]], named: str | None
) -> tuple[list[str], list[str]]:
    """Return the titles of the columns that give splits, and each row's split or ""."""
    titles = _choose_columns(columns, named)
    by_column = [map(_read_column(title, columns[title]).get, columns[title]) for title in titles]
    rows = zip(*by_column, strict=True)
    return titles, [next((s for s in _STRONGEST_FIRST if s in row), "") for row in rows]


def columns_of(entries: Sequence[Entry]) -> dict[str, list[str]]:
    titles = dict.fromkeys(title for entry in entries for title in entry.columns)
    return {title: [entry.columns.get(title, "") for entry in entries] for title in titles}


def follow(listing: Listing, options: Options) -> None:
    """Give the entries the splits that their tables or shards say."""
    for split in ("val", "test"):  # one table may serve both --train-labels and --val-labels
        scored = listing.used(split)
        _, splits = read_splits(columns_of(scored), options.split_column)
        if len(set(splits)) > 1:
            for entry, stated in zip(scored, splits, strict=True):
                entry.split = stated if stated in ("val", "test") else ""
            listing.entries = [entry for entry in listing.entries if entry.split or entry.left_out]
    entries = [entry for entry in listing.entries if entry.split == "train"]
    titles, splits = read_splits(columns_of(entries), options.split_column)
    if not titles:
        if entries and options.split_column not in (None, NO_COLUMN):
            raise UsageError(f"--split-column {options.split_column} is no column of the labels.")
        return
    title = " and ".join(titles)
    if options.val_fraction is not None and "val" in splits:
        raise UsageError(f"--val-fraction has no effect beside the column {title}. Leave it out.")
    listed_as_scored = {entry.file for entry in listing.used("val", "test")}
    for entry, split in zip(entries, splits, strict=True):
        entry.split = split
        entry.left_out = entry.left_out or ("" if split else f"no split in the column {title}")
    twice = {id(e) for e in entries if e.split != "train" and e.file in listed_as_scored}
    listing.entries = [entry for entry in listing.entries if id(entry) not in twice]
    counts = ", ".join(f"{count} {split or 'empty'}" for split, count in Counter(splits).items())
    listing.note(f"The column {title} gives the splits: {counts}", "--split-column")
