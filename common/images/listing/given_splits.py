"""The splits that a column of a table or of shards gives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from common.data.names import folded
from common.errors import UsageError
from common.images.listing import layout
from common.images.splits import ImageData
from common.settings import TRUTH

_TITLE = re.compile(r"(data[ _-]?)?(split|subset|partition)([ _-]?name)?")
_SWITCH = re.compile(r"(is|in)[ _-]?(train|val|test)\w*|(train|val|test)(ing|id|idation)?")
_FOLD = re.compile(r"(k|cv)?[ _-]?fold([ _-]?(id|index))?")


def _side(cell: str) -> str | None:
    is_test = folded(cell).replace("-", "").replace("_", "") == "holdout"
    return "test" if is_test else layout.split_named(cell)


def is_column(title: str, cells: Sequence[str]) -> bool:
    """Whether a column gives splits, by its title or by its values."""
    title, values = folded(title), set(cells) - {""}
    if _SWITCH.fullmatch(title):
        return all(folded(value) in TRUTH for value in values)
    sides = set(map(_side, values)) if len(values) < 10 else {None}
    is_named = None not in sides and len(sides) > 1 and "train" in sides
    return bool(_TITLE.fullmatch(title) or _FOLD.fullmatch(title) or is_named)


def _of_column(title: str, cells: Sequence[str]) -> dict[str, str]:
    """Return the side of each value. That of an empty cell is empty."""
    values = sorted(set(cells) - {""})
    if switch := _SWITCH.fullmatch(folded(title)):
        side = switch[2] or switch[3]
        other = "val" if side == "train" else "train"
        return {value: side if TRUTH[folded(value)] else other for value in values}
    sides = {value: _side(value) for value in values}
    if _FOLD.fullmatch(folded(title)) and not any(sides.values()):
        folds = [value for value in values if not value.startswith("-")]  # -1 is a test row's
        first = min(folds, key=lambda value: (len(value), value), default=None)
        return {v: "val" if v == first else "train" if v in folds else "test" for v in values}
    if unknown := [value for value, side in sides.items() if not side]:
        raise UsageError(
            f"the column {title} has the value {unknown[0]!r}. Write train, val or test there, or "
            "give the column another title if it holds no splits."
        )
    return {value: str(side) for value, side in sides.items()}


def sides_of(columns: Mapping[str, Sequence[str]]) -> tuple[str, list[str]] | None:
    """Return the columns' titles and each image's side. Of several, test wins, and then val."""
    titles = [
        title
        for title, cells in columns.items()
        if title and any(cells) and is_column(title, cells)
    ]
    titles = [title for title in titles if not _FOLD.fullmatch(folded(title))] or titles
    if not titles:
        return None
    by_column = [map(_of_column(t, columns[t]).get, columns[t]) for t in titles]
    ranked = ("test", "val", "train")
    sides = [
        next((side for side in ranked if side in row), "") for row in zip(*by_column, strict=True)
    ]
    return " and ".join(titles), sides


def followed(data: ImageData, wanted: str, holds_out: bool) -> ImageData:
    """Train only on the training rows, and score the `wanted` ones. Test may stand in for val."""
    train, val, notes = data.train, data.val, list(data.notes)
    if (found := sides_of(val.columns)) and len(set(found[1])) > 1:
        is_test = wanted == "test" or "val" not in found[1]
        val = val.subset(np.array(found[1]) == ("test" if is_test else "val"))
    if found := sides_of(train.columns):
        title, sides = found[0], np.array(found[1])
        if holds_out and "val" in sides:
            raise UsageError(
                f"--val-fraction has no effect beside the column {title}. Leave it out."
            )
        scored = layout.scored_split(wanted, "val" in sides or holds_out)
        counts = ", ".join(f"{(sides == s).sum()} {s or 'empty'}" for s in dict.fromkeys(found[1]))
        if not len(val) and scored in sides:
            val, counts = train.subset(sides == scored), f"{counts}; the {scored} rows are scored"
        notes.append(f"The column {title} gives the splits: {counts}")
        train = train.subset(sides == "train")
    return replace(data, train=train, val=val, notes=notes)
