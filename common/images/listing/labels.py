"""Class names: finding them, ordering them, and reading lists of them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from common.data.names import folded
from common.errors import UsageError
from common.files import read_text

CLASS_TITLE = re.compile(
    r"((class|label|categor(y|ie)|target|breed|species|synset|wnid)(e?s)?[ _-]?(ids?|names?|index)?"
    r"|predictionstring|diagnosis|choices?)",
    re.IGNORECASE,
)
_SYNSET = re.compile(r"(n\d{8})[\s,]")  # ImageNet's files follow the id with words or boxes
_BETWEEN_LABELS = [re.compile(own) for own in (r"\s*\|\s*", r"\s*[;,+&/]\s*", r"[\s;,+&/]+")]
_NUMBERED = re.compile(r"(\d{1,9})\s*[,;:\t]\s*(\S.*)")


def in_order(names: Iterable[str]) -> list[str]:
    """Sort class names: by value if all are numbers, so that class 2 is output 2."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def distinct_classes(names: Iterable[str]) -> list[str]:
    """Return the classes that a table's cells name, each in its most common spelling."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(names).most_common():
        is_letter = len(name) == 1  # A and a are two classes of handwriting
        spellings.setdefault(name if is_letter else folded(name), name)
    return in_order(key if key.isdecimal() else name for key, name in spellings.items())


def several_labels(place: object, example: str) -> UsageError:
    return UsageError(
        f"{place} gives a picture several labels, as in {example!r}. The FixRes app learns those, "
        "from a table. Otherwise keep one or, if that is one class's name, list it in --classes."
    )


def as_lists(cells: Iterable[str]) -> dict[str, list[str]] | None:
    """Split each cell, if some are lists of labels. A name of several words is not one."""
    distinct = sorted(set(cells))
    for pattern in _BETWEEN_LABELS:
        parts = {cell: list(filter(None, pattern.split(cell.strip()))) for cell in distinct}
        alone = {folded(cell) for cell, own in parts.items() if len(own) == 1}
        joined = [set(map(folded, own)) for own in parts.values() if len(own) > 1]
        words, lengths = set().union(*joined), set(map(len, joined))
        is_recombined = len(lengths) > 1 and 1.5 * len(words) < len(joined)
        if any(pattern is _BETWEEN_LABELS[0] or own <= alone or is_recombined for own in joined):
            return parts
    return None


def require_single(place: object, cells: Iterable[str]) -> None:
    if lists := as_lists(cells):
        raise several_labels(place, next(cell for cell, own in lists.items() if len(own) > 1))


def as_cell(value: Any) -> str:
    """Write a value of JSON or Parquet as a table's cell would have it."""
    if isinstance(value, dict):
        value = value.get("choices", value.get("path"))  # Label Studio's, and Hugging Face's
    if isinstance(value, list):
        return "|".join(map(as_cell, value))
    return "" if value is None else str(value).strip()


def first_index(names: Collection[str], classes: int, stated: int | None = None) -> int:
    """Return the index that stands for the first class: as the class list has it, or as fits."""
    numbers = [int(key) for name in names if (key := folded(name)).isdecimal()]
    fits = [first for first in (0, 1) if set(numbers) <= set(range(first, first + classes))]
    if stated in fits:
        return stated
    return next(iter(fits), 0) if len(numbers) == len(names) else 0


def class_name(text: str) -> str:
    text = text.strip().strip(",; \t").strip('"').strip()
    return synset[1] if (synset := _SYNSET.match(text)) else text


def _without_header(lines: list[str]) -> list[str]:
    """Drop a header. Of a table, keep the column of names, after that of numbers if it has one."""
    for delimiter in ",;\t":
        header, *rows = csv.reader(lines, delimiter=delimiter)
        titles = [title.strip().lower() for title in header]
        named = [
            i for i, t in enumerate(titles) if t in ("name", "names") or CLASS_TITLE.fullmatch(t)
        ]
        if named and (len(titles) > 1 or delimiter == "\t"):
            columns = list(zip(*(row + [""] * len(titles) for row in rows), strict=False))
            titled_first = [*(columns[i] for i in named if columns), *columns]
            numbers = [c for c in titled_first if all(cell.strip().isdecimal() for cell in c)]
            words = [columns[i] for i in named if columns and columns[i] not in numbers]
            if numbers and words:
                return [f"{n.strip()},{word}" for n, word in zip(numbers[0], words[0], strict=True)]
            return list((words or numbers or [()])[0])
    return lines


def _without_numbers(path: Path, lines: list[str]) -> tuple[list[str], int | None]:
    """Order lines such as `0,cat` by their numbers. Return the names, and the first number."""
    found = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    if not lines or len(found) < len(lines):
        return lines, None
    pairs = sorted((int(match[1]), match[2]) for match in found)
    if [number - min(pairs[0][0], 1) for number, _ in pairs] != list(range(len(pairs))):
        raise UsageError(f"{path} must number its classes from 0 or 1, each once and with no gap.")
    return [name for _, name in pairs], pairs[0][0]


def read_classes(path: Path, known: Collection[str] = ()) -> list[str]:
    return read_numbered(path, known)[0]


def read_numbered(path: Path, known: Collection[str]) -> tuple[list[str], int | None]:
    """Read one class a line, in the order of the outputs, and the first one's number if it has one.

    A line that is one of the `known` names is never taken for a header or a comment.
    """
    lines = [line.strip() for line in read_text(path).split("\n")]
    lines = [line if line in known else re.sub(r"(^#|\s+#\s).*", "", line) for line in lines]
    lines = [line for line in lines if class_name(line)]
    first = None
    if lines and lines[0] not in known:
        try:
            lines, first = _without_numbers(path, _without_header(lines))
        except csv.Error as error:
            raise UsageError(f"{path} is not a list of classes: {error}.") from error
    classes = [class_name(line) for line in lines]
    if not classes:
        raise UsageError(f"{path} is empty. Write one class name on each line.")
    name, count = Counter(classes).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{path} lists the class {name!r} {count} times. Give each its own name.")
    return classes, first
