"""Telling which label a structure's name, or a value in a mask, stands for.

An *entry* is what a file of names lists under a label: a name, a value, or a pattern in which `*`
stands for any text.
"""

import functools
import re
from dataclasses import dataclass

from common.errors import UsageError

BACKGROUND = "background"
IGNORE = "ignore"  # nnU-Net's name for the voxels that nobody has labelled
WILDCARD = "*"
_SEPARATORS = re.compile(r"[\s_.-]+")
_WORD_BOUNDARY = re.compile(
    r"""
    (?<=[a-z])(?=[A-Z])                 # SpinalCord
    | (?<=[GCIP]TV)(?=[a-z])            # GTVp
    | (?<=[A-Z])(?!V)(?=[A-Z][a-z])     # LParotid
    | (?<=\d)(?=\D) | (?<=\D)(?=\d)     # PTV70
    """,
    re.VERBOSE,
)


@functools.cache
def fold_name(name: str) -> str:
    """Return a name without letter case and separators, for comparing names.

    Separators between digits become a space, since they tell 1.2 from 12.
    """
    spaced = _SEPARATORS.sub(" ", name.casefold())
    # Remove each space that does not stand between two digits.
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)


def separate_words(name: str) -> str:
    """Return a name in lower case with one space between its words, as "ptv 70" for PTV70."""
    return _SEPARATORS.sub(" ", _WORD_BOUNDARY.sub(" ", name)).strip().casefold()


@functools.cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Return the regular expression for a pattern, to match with the result of `separate_words`.

    A separator beside a wildcard asks for the end of a word, so that *_L does not match Bowel.
    """
    pieces = []
    for text in pattern.split(WILDCARD):
        # Words may be parted anywhere, except within a number.
        tokens = re.findall(r"\d+(?: \d+)*|.", fold_name(text))
        piece = " ?".join(map(re.escape, tokens))
        if _SEPARATORS.match(text):
            piece = rf"(?<!\S){piece}"
        if _SEPARATORS.match(text[-1:]):
            piece = rf"{piece}(?!\S)"
        pieces.append(piece)
    return re.compile(".*".join(pieces))


@dataclass(frozen=True)
class StoredSynonyms:
    """The key of a checkpoint's manifest that holds the `entries` of its run's synonyms."""

    synonyms: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Synonyms:
    """The names, patterns and values that stand for each label, the background and "ignore"."""

    entries: tuple[tuple[str, str], ...] = ()  # sorted pairs of an entry and its label's name
    # The label of each value that the task's dataset.json lists. No run stores these.
    listed_values: tuple[tuple[int, str], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.entries)

    @functools.cached_property
    def _label_by_folded_name(self) -> dict[str, str]:
        return {fold_name(entry): label for entry, label in self.entries if WILDCARD not in entry}

    @functools.cached_property
    def label_by_value(self) -> dict[int, str]:
        """The label of each mask value that is merged into one."""
        if self.listed_values:
            return dict(self.listed_values)
        return {int(entry): label for entry, label in self.entries if entry.isdecimal()}

    @property
    def label_for_the_rest(self) -> str | None:
        """The label that lists a lone wildcard, and so takes whatever no other entry does."""
        return dict(self.entries).get(WILDCARD)

    @property
    def merges_values(self) -> bool:
        """Whether a mask may hold other values than the labels' own."""
        return bool(self.label_by_value or self.label_for_the_rest)

    def find_label(self, name: str) -> str | None:
        """Return the name of the label that a structure stands for, if any entry matches it.

        A name wins over a pattern, and the background's patterns win over other labels'.
        """
        if label := self._label_by_folded_name.get(fold_name(name)):
            return label
        words = separate_words(name)
        matches = {
            label
            for entry, label in self.entries
            if WILDCARD in entry and entry != WILDCARD and _compile_pattern(entry).fullmatch(words)
        }
        if BACKGROUND in matches:
            return BACKGROUND
        if len(matches) > 1:
            raise UsageError(
                f"the structure {name} matches patterns of {' and of '.join(sorted(matches))}. "
                "List its name under one of them in --names-file."
            )
        if matches:
            return matches.pop()
        return None if fold_name(name) == IGNORE else self.label_for_the_rest

    def fold(self, name: str) -> str:
        """Return the folded name of a structure's label or, if no entry matches, its own."""
        return fold_name(self.find_label(name) or name)

    def describe_changes(self, earlier: "Synonyms") -> list[str]:
        """Return a phrase for each entry that was added to, or removed from, the `earlier` ones."""
        changes = []
        for verb, first, second in (("has gained", self, earlier), ("has lost", earlier, self)):
            known = {(separate_words(entry), label) for entry, label in second.entries}
            changes += [
                f"{label} {verb} {entry}"
                for entry, label in first.entries
                if (separate_words(entry), label) not in known
            ]
        return changes
