"""Class names: finding them, ordering them, and reading lists of them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from common.data.names import folded
from common.errors import UsageError
from common.files import read_text

CLASS_TITLE = re.compile(
    r"((class|label|categor(y|ie)|target|breed|species|synset|wnid)(e?s)?[ _-]?(ids?|names?|index)?"
    r"|predictionstring|diagnosis)",
    re.IGNORECASE,
)
_SYNSET = re.compile(r"(n\d{8})[\s,]")  # ImageNet's files follow the id with words or boxes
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


def _without_numbers(path: Path, lines: list[str]) -> list[str]:
    """Order lines such as `0,cat` by their numbers, and drop those."""
    found = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    if not lines or len(found) < len(lines):
        return lines
    pairs = sorted((int(match[1]), match[2]) for match in found)
    if [number - min(pairs[0][0], 1) for number, _ in pairs] != list(range(len(pairs))):
        raise UsageError(f"{path} must number its classes from 0 or 1, each once and with no gap.")
    return [name for _, name in pairs]


def read_classes(path: Path, known: Collection[str] = ()) -> list[str]:
    """Read one class a line, in the order of the network's outputs.

    A line that is one of the `known` names is never taken for a header or a comment.
    """
    lines = [line.strip() for line in read_text(path).split("\n")]
    lines = [line if line in known else re.sub(r"(^#|\s+#\s).*", "", line) for line in lines]
    lines = [line for line in lines if class_name(line)]
    if lines and lines[0] not in known:
        try:
            lines = _without_numbers(path, _without_header(lines))
        except csv.Error as error:
            raise UsageError(f"{path} is not a list of classes: {error}.") from error
    classes = [class_name(line) for line in lines]
    if not classes:
        raise UsageError(f"{path} is empty. Write one class name on each line.")
    name, count = Counter(classes).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{path} lists the class {name!r} {count} times. Give each its own name.")
    return classes
