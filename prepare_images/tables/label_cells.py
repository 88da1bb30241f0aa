"""From the text of a cell to its labels. A cell is one class, unless its syntax says otherwise."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from common.data.names import NameIndex, fold_name
from common.errors import UsageError
from common.images.class_lists import ClassList, clean_class_name, sort_classes

BETWEEN_LABELS = "|"
_BAR = re.compile(r"\s*\|\s*")
_COMMA = re.compile(r"\s*[;,]\s*")
_SIGN = re.compile(r"\s*[;,+&/]\s*")
_SIGN_OR_SPACE = re.compile(r"[\s;,+&/]+")
_LISTS_PER_WORD = 1.5  # with more, the cells are combinations of a few labels


def to_cell(value: Any) -> str:
    """Write a value of JSON or Parquet as a table's cell would have it."""
    if isinstance(value, dict):
        value = value.get("choices", value.get("path"))  # Label Studio's, and Hugging Face's
    if isinstance(value, list | tuple):
        return BETWEEN_LABELS.join(map(to_cell, value))
    return "" if value is None else str(value).strip()


def clean(cell: str) -> str:
    """Return a cell's label, or its labels parted by bars if it is a list of JSON or of Python."""
    first_and_last = cell[:1] + cell[-1:]
    if first_and_last in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return to_cell(parse(cell))
    return clean_class_name(cell)


def find_distinct(labels: Iterable[str]) -> list[str]:
    """Return the classes that the labels name, each in its most common spelling."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        is_letter = len(label) == 1  # A and a are two classes of handwriting
        spellings.setdefault(label if is_letter else fold_name(label), label)
    # A number is returned in its folded form, so that 007 becomes 7.
    return sort_classes(key if key.isdecimal() else label for key, label in spellings.items())


def find_first_number(labels: Collection[str], class_list: ClassList) -> int:
    """Return the number of the first class, 0 or 1, for labels that are class numbers.

    The number that the class list states is used if the labels fit it. Otherwise their range
    decides, and 0 wins in doubt.
    """
    numbers = [int(key) for key in map(fold_name, labels) if key.isdecimal()]
    count = len(class_list.names)
    fitting = [first for first in (0, 1) if set(numbers) <= set(range(first, first + count))]
    if class_list.first_number is not None and class_list.first_number in fitting:
        return class_list.first_number
    if fitting and len(numbers) == len(labels):
        return fitting[0]
    return 0


class _Cut:
    """The cells, cut at one kind of separator. A cell with several parts is called a list.

    A folded name is one without differences of case and spacing, as `fold_name` returns it.
    """

    def __init__(
        self, cells: Collection[str], classes: Sequence[str], separator: re.Pattern[str]
    ) -> None:
        self.parts: dict[str, list[str]] = {}  # of each cell
        self.lists: dict[str, set[str]] = {}  # the folded parts of each cell that has several
        for cell in cells:
            parts = [part for part in separator.split(cell.strip()) if part]
            self.parts[cell] = parts
            if len(parts) > 1:
                self.lists[cell] = set(map(fold_name, parts))
        self._single_labels = {
            fold_name(name) for name in (*cells, *classes) if name not in self.lists
        }

    def find_lists_of_known_labels(self) -> list[str]:
        """Return the lists whose parts are all classes, or whole cells elsewhere."""
        return [cell for cell, parts in self.lists.items() if parts <= self._single_labels]

    def recombines_few_words(self) -> bool:
        """Whether the lists look like combinations of a few labels, and not like classes' names.

        They do if there are far more lists than words, and the lists have several lengths.
        """
        words = set().union(*self.lists.values())
        lengths = set(map(len, self.lists.values()))
        return len(lengths) > 1 and _LISTS_PER_WORD * len(words) < len(self.lists)


def split_into_labels(
    place: object, cells: Iterable[str], classes: Sequence[str], *, multi_label: bool | None
) -> dict[str, list[str]]:
    """Return the labels of each cell that is not the name of one of the known `classes`.

    Bars part labels. So do commas, if each part is a cell of its own elsewhere. Other cells that
    look like lists could as well be classes such as "apple pie", so the user must decide.

    `multi_label` is that decision, or None if the user has made none. `place` names the cells' file
    in the error.
    """
    known = NameIndex(classes)
    unknown = sorted(cell for cell in set(cells) if known.find(cell) is None)
    uncut = {cell: [cell] if cell else [] for cell in unknown}
    if multi_label is False:
        return uncut
    at_bars = _Cut(unknown, classes, _BAR)
    if at_bars.lists:
        return at_bars.parts
    at_commas = _Cut(unknown, classes, _COMMA)
    are_all_parts_known = len(at_commas.find_lists_of_known_labels()) == len(at_commas.lists)
    if at_commas.lists and (multi_label or are_all_parts_known):
        return at_commas.parts
    for separator in (_SIGN, _SIGN_OR_SPACE):
        cut = _Cut(unknown, classes, separator)
        if cut.lists and multi_label:
            return cut.parts
        likely_lists = cut.find_lists_of_known_labels()
        if likely_lists or cut.recombines_few_words():
            example = likely_lists[0] if likely_lists else next(iter(cut.lists))
            raise UsageError(
                f"{place} has the label {example!r}, which could be one class or several labels. "
                "If each cell is one class, pass --multi-label false. If an image may have "
                "several, pass --multi-label to the FixRes app, which learns those."
            )
    return uncut
