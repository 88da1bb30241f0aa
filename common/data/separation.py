"""Keeping what trains apart from what is scored: no content, copy or group is on both sides."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from common.data import groups
from common.data.copies import Looks
from common.data.groups import Clues, Groups
from common.data.seen import Seen

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

# A record has no pixels to compare, so a signature must be nearer than a copy's needs to be, and
# from a set in which few pictures are alike.
_MOST_ALIKE, _MOST_SIGNATURES = 0.1, 250_000
WAYS_ON = "--group-by chooses other groups, or none, and --score-seen scores such examples too"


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
    def _ids(self) -> Sequence[str]:
        return self.groups.keys if self.groups.are_ids else [""] * len(self.contents)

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
        return record.has_held_out(self.contents)

    def are_held_out(self, some: Mask, record: Seen) -> bool:
        return record.has_held_out_exactly(list(compress(self.contents, some)))

    def seen_in(self, record: Seen) -> Mask:
        """Return the examples that trained those weights, and those related to them."""
        is_seen = record.has_trained_on(self.contents) | record.has_trained_on(self.looks.values)
        is_seen |= record.has_trained_on_groups(self._ids)
        new = np.flatnonzero(~is_seen & ~self.held_out_in(record))
        is_seen[new] = record.resembles(self.looks.signatures[new])
        return self.related_to(is_seen)

    def record(self, trained: Mask, scored: Mask, parent: Seen) -> Seen:
        is_distinct = trained & self.looks.signatures.any(1)
        is_distinct &= ~np.isin(self.originals, self.originals[self.looks.look_alikes])
        if is_distinct.sum() < (1 - _MOST_ALIKE) * trained.sum() or len(trained) > _MOST_SIGNATURES:
            is_distinct[:] = False
        return parent.extend(
            trained=[*compress(self.contents, trained), *compress(self.looks.values, trained)],
            held_out=compress(self.contents, scored),
            group_ids=compress(self._ids, trained),
            hashes=self.looks.signatures[is_distinct],
            group_by=self.rule,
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
    if inherited.lower() == groups.NONE and not record.has_trained_on(contents).any():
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
