"""Class names: their order, and files that list them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from common.errors import UsageError
from common.files import read_text

CLASS_TITLE = re.compile(
    r"((class|label|categor(y|ie)|target|breed|species|synset|wnid)(e?s)?[ _-]?(ids?|names?|index)?"
    r"|predictionstring|diagnosis|choices?)",
    re.IGNORECASE,
)
_SYNSET = re.compile(r"(n\d{8})[\s,]")  # ImageNet's files follow the id with words or boxes
_NUMBERED_LINE = re.compile(r"(\d{1,9})\s*[,;:\t]\s*(\S.*)")
_COMMENT = re.compile(r"(^#|\s+#\s).*")
_UNUSED = re.compile(r"\(unused \d+\)")


class ClassList(NamedTuple):
    names: list[str]
    first_number: int | None = None  # 0 or 1, if the file numbers its classes


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sort class names. If all are numbers they go by value, so that class 2 is output 2."""
    ordered = sorted(names)
    if all(name.isdecimal() for name in ordered):
        return sorted(ordered, key=int)
    return ordered


def add_unused(classes: list[str], outputs: int) -> list[str]:
    """Return the classes, padded with names such as `(unused 7)` to the number of `outputs`."""
    return classes + [f"(unused {index})" for index in range(len(classes), outputs)]


def drop_unused(classes: Iterable[str]) -> list[str]:
    """Return the class names, without placeholders such as "(unused 7)"."""
    return [name for name in classes if not _UNUSED.fullmatch(name)]


def clean_class_name(text: str) -> str:
    """Strip the quotes and the separators that an editor leaves around a name."""
    text = text.strip().strip(",; \t").strip('"').strip()
    synset = _SYNSET.match(text)
    return synset.group(1) if synset else text


def _is_numeric(column: Iterable[str]) -> bool:
    return all(cell.strip().isdecimal() for cell in column)


def _drop_header(lines: list[str]) -> list[str]:
    """Return a class list's lines without their header, or unchanged if they have none.

    Of a table, only the column of names is returned, as `number,name` if a column has numbers.
    """
    # Each delimiter is tried, until one cuts the first line into titles that speak of classes.
    for delimiter in ",;\t":
        header, *rows = csv.reader(lines, delimiter=delimiter)
        titles = [title.strip().lower() for title in header]
        is_class_title = [t in ("name", "names") or CLASS_TITLE.fullmatch(t) for t in titles]
        # One title may mean the wrong delimiter, so it is accepted only with the last, the tab.
        must_try_next_delimiter = len(titles) == 1 and delimiter != "\t"
        if not any(is_class_title) or must_try_next_delimiter:
            continue
        padded_rows = [row + [""] * len(titles) for row in rows]
        columns = list(zip(*padded_rows, strict=False))
        # The columns whose titles speak of classes. Numbers may also come from any other column.
        titled = [column for column, is_it in zip(columns, is_class_title, strict=False) if is_it]
        numbers = [column for column in (*titled, *columns) if _is_numeric(column)]
        names = [column for column in titled if not _is_numeric(column)]
        if numbers and names:
            pairs = zip(numbers[0], names[0], strict=True)
            return [f"{number.strip()},{name}" for number, name in pairs]
        candidates = names or numbers
        return list(candidates[0]) if candidates else []
    return lines


def _order_by_numbers(path: Path, lines: list[str]) -> ClassList:
    """Order lines such as `0,cat` by their numbers. Other lines stay as they are."""
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if not lines or len(matches) < len(lines):
        return ClassList(lines)
    numbered = sorted((int(match[1]), match[2]) for match in matches)
    lowest_number, _ = numbered[0]
    # The numbering must begin at 0 or 1. A higher start fails the next check.
    first = min(lowest_number, 1)
    if [number for number, _ in numbered] != list(range(first, first + len(numbered))):
        raise UsageError(f"{path} must number its classes from 0 or 1, each once and with no gap.")
    return ClassList([name for _, name in numbered], first)


def read_class_list(path: Path, known: Collection[str] = ()) -> ClassList:
    """Read one class from each line, in the order of the network's outputs.

    A line that is one of the `known` names is never taken for a header or a comment.
    """
    lines = [line.strip() for line in read_text(path).split("\n")]
    lines = [line if line in known else _COMMENT.sub("", line) for line in lines]
    listed = ClassList([line for line in lines if clean_class_name(line)])
    if listed.names and listed.names[0] not in known:
        try:
            listed = _order_by_numbers(path, _drop_header(listed.names))
        except csv.Error as error:
            raise UsageError(f"{path} is not a list of classes: {error}.") from error
    names = [clean_class_name(line) for line in listed.names]
    if not names:
        raise UsageError(f"{path} is empty. Write one class name on each line.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{path} lists the class {name!r} {count} times. Give each its own name.")
    return ClassList(names, listed.first_number)


def one_class_error(place: object, name: str, remedy: str = "") -> UsageError:
    """Return the refusal of training images that all have one class."""
    remedy = remedy or "Add training images of another class, such as the defects to be found."
    return UsageError(
        f"{place} has training images of one class only ({name}). A classifier learns what tells "
        "two or more classes apart, so it cannot learn from normal images alone to find the "
        f"others. {remedy}"
    )


def several_labels_error(place: object, example: str) -> UsageError:
    return UsageError(
        f"{place} gives an image several labels, as in {example!r}. The FixRes app learns those, "
        "from a table. Otherwise keep one or, if it is one class, pass --multi-label false."
    )
