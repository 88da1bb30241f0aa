"""Class lists and label files."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from common.errors import UsageError
from common.files import read_text

_SYNSET = re.compile(r"(n\d{8})\s")  # ImageNet's files follow the id with words or boxes
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_FILE_TITLE = re.compile(r"(image|img|file)[ _]?(id|name|path)?|path|name|id", re.IGNORECASE)
_CLASS_TITLE = re.compile(
    r"(class|label|category)([ _]?(id|name))?|predictionstring", re.IGNORECASE
)


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


class NameIndex:
    """Finds a name exactly or, where only one matches, in any case, spacing and Unicode form."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(names)}
        counts = Counter(_folded(name) for name in names)
        self._loose = {_folded(n): i for i, n in enumerate(names) if counts[_folded(n)] == 1}

    def find(self, name: str) -> int | None:
        return self._exact.get(name, self._loose.get(_folded(name)))


def _lines(path: Path) -> list[tuple[int, str]]:
    numbered = enumerate(read_text(path).split("\n"), start=1)
    return [(number, line.strip()) for number, line in numbered if line.strip()]


def _name_and_class_lines(path: Path) -> list[tuple[int, str]]:
    """A table whose header names both columns may have them in any order, among others."""
    numbered = enumerate(read_text(path).split("\n"), start=1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    for delimiter in ",;\t" if lines else "":
        header = [text.strip('" ') for text in lines[0][1].split(delimiter)]
        files, classes = (
            [column for column, text in enumerate(header) if title.fullmatch(text)]
            for title in (_FILE_TITLE, _CLASS_TITLE)
        )
        if len(files) == len(classes) == 1:
            rows = (next(csv.reader([line], delimiter=delimiter)) for _, line in lines)
            filled = (row + [""] * len(header) for row in rows)
            pairs = (f"{row[files[0]].strip()},{row[classes[0]]}" for row in filled)
            return [(number, pair) for (number, _), pair in zip(lines, pairs, strict=True)]
    return _lines(path)


def _class_name(text: str) -> str:
    text = text.strip(",; \t").strip('"')
    return synset[1] if (synset := _SYNSET.match(text)) else text


def read_classes(path: Path) -> list[str]:
    """One class a line, in the order of the network's outputs."""
    classes = [_class_name(line) for _, line in _lines(path)]
    if not classes:
        raise UsageError(f"{path} is empty. Write one class name on each line.")
    name, count = Counter(classes).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{path} lists the class {name!r} {count} times. Give each its own name.")
    return classes


def read_labels(path: Path, files: Sequence[str], classes: Sequence[str]) -> tuple[list[int], int]:
    """The class index of each file, and the number of lines that name none of the files."""
    by_name, by_class = NameIndex(files), NameIndex(classes)
    by_stem = NameIndex([str(PurePosixPath(file).with_suffix("")) for file in files])

    def split(line: str) -> tuple[int, str] | None:
        # Both halves may hold spaces, so take the longest start that is a file's name.
        for gap in reversed(list(_SEPARATOR.finditer(line))):
            name = line[: gap.start()].strip('"').replace("\\", "/")
            for candidate in (name, name.rpartition("/")[2]):
                for index in (by_name.find(candidate), by_stem.find(candidate)):
                    if index is not None:
                        return index, _class_name(line[gap.end() :])
        return None

    labels: dict[int, int] = {}
    unused = 0
    for number, line in _name_and_class_lines(path):
        if (entry := split(line)) is None:
            unused += 1
            continue
        file, name = entry
        label = by_class.find(name)
        # Where classes are named by numbers, an unknown number is a mistake and not an index.
        if label is None and name.isdecimal() and not any(c.isdecimal() for c in classes):
            label = int(name) if int(name) < len(classes) else None
        if label is None:
            raise UsageError(
                f"{path}, line {number}: {name!r} is not a class. "
                f"Use a class's name, such as {classes[0]!r}, or its index from 0."
            )
        if labels.setdefault(file, label) != label:
            raise UsageError(f"{path}, line {number}: {files[file]} has two classes. Keep one.")
    missing = [file for index, file in enumerate(files) if index not in labels]
    if missing:
        raise UsageError(
            f"{path} has no class for {len(missing)} images, such as {missing[0]}. "
            "Add a line 'name class' for each, or head a table's columns 'name' and 'class'."
        )
    return [labels[index] for index in range(len(files))], unused
