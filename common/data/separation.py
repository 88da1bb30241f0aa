"""Keeping what trains apart from what is scored: no content, copy or group is on both sides."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.data import copies, groups
from common.data.copies import Looks
from common.data.groups import Clues, Groups
from common.data.seen import Marks, Seen, marks_of

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

# A record has no pixels to compare, so a signature must be nearer than a copy's needs to be, and
# from a set in which few pictures are alike.
_RADIUS, _MOST_ALIKE, _MOST_SIGNATURES = 12, 0.1, 250_000
_SEEN = "training data, its copies or its groups"
NO_RECORD = "these weights have no record of their training data, so some of it may be scored."
WAYS_ON = "--group-by chooses other groups, or none, and --score-seen scores such examples too"


class Overlap(NamedTuple):
    """The examples to be scored that the weights have seen: as they are, as a copy or by group."""

    left_out: int = 0
    scored: int = 0

    def notes(self) -> list[str]:
        text = f"Left out of the score: {self.left_out} of the examples, as {_SEEN}"
        return [text] if self.left_out else []

    def warnings(self) -> list[str]:
        text = f"The score is too high: {self.scored} of the examples belong to {_SEEN}."
        return [text] if self.scored else []


def _equal_pairs(keys: Sequence[str]) -> list[tuple[int, int]]:
    firsts: dict[str, int] = {}
    pairs = ((firsts.setdefault(key, item), item) for item, key in enumerate(keys) if key)
    return [(first, item) for first, item in pairs if first != item]


def _joined(roots: Iterable[int], pairs: Iterable[Sequence[int]]) -> Indices:
    """Join sets of examples. Each set is known by its first member."""
    parents = list(roots)

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = item = parents[parents[item]]
        return item

    for pair in pairs:
        first, second = sorted(map(root, pair))
        parents[second] = first
    return np.array([root(item) for item in range(len(parents))], np.intp)


@dataclass(frozen=True)
class Examples:
    """All that tells whether two examples are related."""

    contents: Sequence[str]  # each one's digest, or "" if it cannot be read
    looks: Looks
    groups: Groups
    rule: str = ""  # the user's --group-by

    @cached_property
    def originals(self) -> Indices:
        """For each example, the first of its copies."""
        pairs = (*_equal_pairs(self.contents), *_equal_pairs(self.looks.values), *self.looks.pairs)
        return _joined(range(len(self.contents)), pairs)

    @cached_property
    def units(self) -> Indices:
        """For each example, the first of those that must stay on its side."""
        return _joined(self.originals.tolist(), _equal_pairs(self.groups.keys))

    @cached_property
    def _marks(self) -> Marks:
        keys = self.groups.keys if self.groups.are_ids else [""] * len(self.contents)
        ids = (key and f"group {key.casefold()}" for key in keys)
        return np.column_stack([marks_of(own) for own in (self.contents, self.looks.values, ids)])

    def named_units(self) -> Indices:
        """Like `units`, with nothing but the groups that the user's rule names."""
        return _joined(
            range(len(self.contents)), _equal_pairs(self.groups.keys if self.rule else ())
        )

    def describe(self) -> list[str]:
        count = int((self.originals != np.arange(len(self.originals))).sum())
        text = f"Copies: {count}, each on the side of the example that it repeats"
        return [self.groups.describe(), *([text] if count else [])]

    def related_to(self, some: Mask) -> Mask:
        return np.isin(self.units, self.units[some])

    def held_out_in(self, record: Seen) -> Mask:
        return np.isin(self._marks[:, 0], record.held_out)

    def are_held_out(self, some: Mask, record: Seen) -> bool:
        """Whether these are the very examples that the record's run scored."""
        return np.array_equal(np.unique(self._marks[some, 0]), np.unique(record.held_out))

    def seen_in(self, record: Seen) -> Mask:
        """Return the examples that trained those weights, and those related to them."""
        is_seen = np.asarray(np.isin(self._marks, record.trained[record.trained != 0]).any(1))
        new = np.flatnonzero(~is_seen & ~self.held_out_in(record))
        if len(new) and len(record.signatures):
            both = np.concatenate([self.looks.signatures[new], record.signatures])
            first, second, _ = copies.near_pairs(both, _RADIUS).T
            is_seen[new[first[(first < len(new)) & (second >= len(new))]]] = True
        return self.related_to(is_seen)

    def record(self, trained: Mask, scored: Mask, parent: Seen) -> Seen:
        is_distinct = trained & self.looks.signatures.any(1)
        is_distinct &= ~np.isin(self.originals, self.originals[self.looks.look_alikes])
        if is_distinct.sum() < (1 - _MOST_ALIKE) * trained.sum() or len(trained) > _MOST_SIGNATURES:
            is_distinct[:] = False
        signatures = np.concatenate([parent.signatures, self.looks.signatures[is_distinct]])
        marks = np.union1d(parent.trained, self._marks[trained])
        return Seen(
            marks, np.unique(self._marks[scored, 0]), np.unique(signatures, axis=0), self.rule
        )


def examine(
    contents: Sequence[str],
    clues: Clues,
    rule: str | None,
    record: Seen,
    look: Callable[[bool], Looks],
    is_divided: bool,
) -> Examples:
    """Find groups and copies. `look` is told whether only exact copies count.

    Where the user's data `is_divided`, only groups that have ids can span the sides.
    """
    inherited = record.group_by
    if inherited.lower() == groups.NONE and not np.isin(marks_of(contents), record.trained).any():
        inherited = ""  # it was said of other data
    found = groups.find(clues, rule, inherited)
    if is_divided and not found.are_ids:
        found = Groups([""] * len(contents))
    rule = rule or inherited
    return Examples(contents, look(rule.lower() == groups.NONE), found, rule)


def hold_out(
    labels: NDArray[np.int64], units: Indices, trained: Mask, held: Mask, share: float, seed: int
) -> Mask:
    """Choose whole units to validate on, so that each class has about its `share` there.

    A unit with a `trained` example is never chosen. Any other with a `held` one always is.
    """
    members = defaultdict[int, list[int]](list)
    for unit, label in zip(units.tolist(), labels.tolist(), strict=True):
        members[unit].append(label)
    closed = set(units[trained].tolist())
    chosen = set(units[held].tolist()) - closed
    sizes, counts = Counter(labels.tolist()), Counter(n for unit in chosen for n in members[unit])
    wanted = {n: min(max(round(size * share), 1), size - 1) for n, size in sizes.items()}

    def cost(unit: int) -> float:
        """How much further from their shares the classes would be with this unit."""
        own = Counter(members[unit]).items()
        if unit in closed or unit in chosen or any(counts[n] + k == sizes[n] for n, k in own):
            return np.inf
        return sum(k * (k + 2 * (counts[n] - wanted[n])) / wanted[n] ** 2 for n, k in own)

    def choose(unit: int) -> None:
        chosen.add(unit)
        counts.update(members[unit])

    by_label = np.argsort(labels, kind="stable")
    ends = np.cumsum([sizes[label] for label in sorted(sizes)])
    for label, items in zip(sorted(sizes), np.split(by_label, ends), strict=False):
        order = units[np.random.default_rng([seed, label]).permutation(items)].tolist()
        for unit in (order := list(dict.fromkeys(order))):
            if counts[label] < wanted[label] and cost(unit) < 0:
                choose(unit)
        if not counts[label] and cost(cheapest := min(order, key=cost)) < np.inf:
            choose(cheapest)
    return np.isin(units, list(chosen))
