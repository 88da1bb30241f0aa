"""Which examples belong together, such as one patient's, and so must stay on one side."""

import csv
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from common.data.names import FileIndex, folded
from common.errors import UsageError
from common.files import read_text

NONE = "none"
_ID = r"[ _.-]?(u?id|no|nr|number|name|code|key)s?"
# Titles of columns, the widest group first.
_TITLES = (
    re.compile(rf"(patient|subject|participant|person|individual|donor|animal)({_ID})?|pid|mrn"),
    re.compile(rf"(case|lesion|specimen|slide|wsi|video|clip)({_ID})?"),
    re.compile(rf"(group|study|exam|series|session|scan|sequence|seq|track)(instance)?{_ID}"),
)
_OTHER_TITLES = re.compile(r"|labels?|class|target|category|split|subset|set|fold|index|unnamed: 0")
_UNKNOWN = {"", "-", "-1", "?", "na", "n/a", "nan", "none", "null", "unknown", "anonymous"}
_TABLE = re.compile(r"(.*\.(?:csv|tsv))(?::(.+))?", re.IGNORECASE)
_PERSON = re.compile(
    r"(?<![a-z])(?:(?:patient|subject|participant|person|donor|animal|mouse|subj?|pat|pt)"
    r"[ _-]?(?:id[ _-]?)?[a-z]?\d+|sub-[a-z0-9]+"  # the second is BIDS's
    r"|tcga-\w\w-\w{4}|brats-[a-z]{3}-\d{5}|\d{3}_s_\d{4}|(?<=sob_[bm]_)[a-z]+-\d+-\d+)"
)
_ROBOFLOW = re.compile(r".+(?=\.rf\.\w+$)")
_SOURCE = re.compile(r"(?<![a-z])(?:case|lesion|slide|specimen|video|vid|clip)[ _-]?\d+")
_BEFORE_A_PART = re.compile(
    r".*\d[a-z]?(?=[ _-]+(?:(?:frame|slice|visit|ses|session|shot|view|tile|patch|crop|aug|tp)"
    r"[ _-]?\d+|(?P<side>left|right|od|os|ed|es|pre|post)$))"
)
_BEFORE_A_COUNT = re.compile(r".*\d(?=[ _-]\d{1,3}$)")
_FEWEST_IDS, _FEWEST_COUNTED = 5, 10


class Groups(NamedTuple):
    keys: Sequence[str]  # for each example; empty where it has no group
    source: str = ""
    are_ids: bool = True  # then an equal key in another folder or data set is the same group

    @property
    def joins_any(self) -> bool:
        keys = list(filter(None, self.keys))
        return len(set(keys)) < len(keys)

    def describe(self) -> str:
        sizes = Counter(filter(None, self.keys))
        if not self.joins_any:
            return "Groups: none. If examples belong together, as a patient's do, give --group-by."
        key, size = sizes.most_common(1)[0]
        return (
            f"Groups: {len(sizes)}, by {self.source}, such as {key} with {size} examples. Each "
            "stays on one side; --group-by chooses others."
        )


@dataclass(frozen=True)
class Clues:
    """What is known of each example before it is read."""

    paths: Sequence[str]  # below the data's folder, without the extension
    classes: Sequence[str]  # its class's name, or ""
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def below_class(self) -> list[str]:
        """Return the paths without their classes' folders."""
        pairs = zip(self.paths, self.classes, strict=True)
        return [f"/{path}".replace(f"/{name}/", "/", 1)[1:] for path, name in pairs]


def _known(cells: Sequence[str]) -> list[str]:
    keys = {cell: key if (key := folded(cell)) not in _UNKNOWN else "" for cell in set(cells)}
    return [keys[cell] for cell in cells]


def _matches(pattern: re.Pattern[str], texts: Sequence[str]) -> list[str]:
    return [found[0] if (found := pattern.search(text)) else "" for text in texts]


def _in_table(path: Path, title: str | None, clues: Clues) -> Groups:
    lines, files = read_text(path).splitlines(), FileIndex(clues.paths, with_extensions=False)
    rows = csv.reader(lines, delimiter=max(",;\t", key="".join(lines).count))
    cells = ([cell.strip() for cell in row] for row in rows if any(row))
    columns = [column for column in itertools.zip_longest(*cells, fillvalue="") if any(column)]
    named = max(columns, key=lambda c: len(set(map(files.find, c[:2000])) - {None}), default=())
    items = list(map(files.find, named))
    start = next((row for row, item in enumerate(items) if item is not None), 0)
    others = {
        folded(c[start - 1]) if start else str(n): c
        for n, c in enumerate(columns)
        if c is not named
    }
    usual = [own for pattern in _TITLES for own in others if pattern.fullmatch(own)][:1]
    rest = [own for own in others if not _OTHER_TITLES.fullmatch(own)] or list(others)
    titles = [folded(title)] if title else usual or rest
    if len(titles) != 1 or titles[0] not in others:
        raise UsageError(
            f"{path} needs a column of names and one of groups. Its others are "
            f"{', '.join(others) or 'none'}: choose one as --group-by {path}:TITLE."
        )
    keys = [""] * len(clues.paths)
    for item, key in zip(items, others[titles[0]], strict=True):
        if item is not None and keys[item] not in ("", key):
            raise UsageError(f"{path} puts {clues.paths[item]} in two groups. Keep one.")
        if item is not None:
            keys[item] = key
    return Groups(keys, path.name)


def is_title(title: str) -> bool:
    return any(pattern.fullmatch(title.lower()) for pattern in _TITLES)


def is_table(rule: str) -> bool:
    return bool(_TABLE.fullmatch(rule))


def _by_rule(rule: str, clues: Clues) -> Groups:
    if table := _TABLE.fullmatch(rule):
        return _in_table(Path(table[1]).expanduser(), table[2], clues)
    for title, cells in clues.columns.items():
        if folded(title) == folded(rule):
            return Groups(cells, f"the column {title}")
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise UsageError(f"--group-by is not a regular expression: {error}.") from error
    texts = zip(clues.below_class(), clues.paths, strict=True)
    found = (pattern.search(short) or pattern.search(whole) for short, whole in texts)
    return Groups([m[1 if m.lastindex else 0] or "" if m else "" for m in found], f"'{rule}'")


def _by_subfolders(paths: Sequence[str], clues: Clues) -> Iterator[Groups]:
    """Yield the first level with enough folders to be patients, or else the deepest."""
    folders, keys = [path.split("/")[:-1] for path in paths], list[str]()
    for depth in range(1, max(map(len, folders), default=0) + 1):
        keys = ["/".join(own[:depth]) for own in folders]
        if len(set(keys) - {""}) >= _FEWEST_IDS and not _follows_classes(keys, clues):
            yield Groups(keys, "subfolder")
            return
    pairs = zip(paths, clues.paths, strict=True)
    if keys and all(short != whole for short, whole in pairs):  # they lie in class folders
        yield Groups(keys, "subfolder", are_ids=False)


def _follows_classes(keys: Sequence[str], clues: Clues) -> bool:
    """Whether no class has two groups, as with cat_001 to cat_500, or CLASS/images/."""
    pairs = {(name, key) for name, key in zip(clues.classes, keys, strict=True) if key}
    return len(pairs) == len({name for name, _ in pairs})


def _guesses(clues: Clues) -> Iterator[Groups]:
    """Yield each way in which the examples may be grouped, the surest first."""
    titled = [t for pattern in _TITLES for t in clues.columns if pattern.fullmatch(t.lower())]
    for title in titled:
        if len(set(keys := _known(clues.columns[title])) - {""}) > 1:
            yield Groups(keys, f"the column {title}")
    paths = clues.below_class()
    lower = [path.lower() for path in paths]
    pairs = zip(_matches(_PERSON, lower), clues.classes, strict=True)
    people = ["" if key in name.lower() else key for key, name in pairs]  # unless they are classes
    if len(set(people) - {""}) > 1:
        yield Groups(people, "the patient in each name")
    stems = list(map(posixpath.basename, lower))
    originals = zip(clues.classes, _matches(_ROBOFLOW, stems), strict=True)
    parts = zip(map(_BEFORE_A_PART.match, stems), clues.classes, strict=True)
    weaker = [
        *_by_subfolders(paths, clues),
        Groups(_matches(_SOURCE, lower), "the case or video in each name"),
        Groups(
            [m[0] if m and m["side"] != n.lower() else "" for m, n in parts], "each name's start"
        ),
        Groups([key and f"{name}/{key}" for name, key in originals], "Roboflow's original"),
    ]
    if all(keys := _matches(_BEFORE_A_COUNT, stems)) and len(set(keys)) >= _FEWEST_COUNTED:
        weaker.append(Groups(keys, "each name without its last number", are_ids=False))
    yield from (own for own in weaker if own.joins_any and not _follows_classes(own.keys, clues))


def find(clues: Clues, rule: str | None, inherited: str | None = None) -> Groups:
    """Group by the user's `rule`, else by that of earlier weights if it fits, else as is usual."""
    nothing = Groups([""] * len(clues.paths))
    if (rule or inherited or "").lower() == NONE:
        return nothing
    if rule:
        found = _by_rule(rule, clues)
        lost = [path for path, key in zip(clues.paths, found.keys, strict=True) if not key]
        is_column = any(found.keys is cells for cells in clues.columns.values())
        if lost and not (is_column and any(found.keys)):
            raise UsageError(
                f"--group-by finds no group for {lost[0]} ({len(lost)} in all). Give a column's "
                "title, a table with a row for each, or a pattern such as '^[^_]+'."
            )
        return found._replace(keys=_known(found.keys)) if is_column else found
    with suppress(UsageError):
        if inherited and any((found := _by_rule(inherited, clues)).keys):
            return found._replace(keys=_known(found.keys))
    guesses = list(_guesses(clues))
    # Ids that join nothing yet still tell whose a later example is.
    return next((own for own in guesses if own.joins_any), guesses[0] if guesses else nothing)
