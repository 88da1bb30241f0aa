"""Choosing whole groups of images so that each class gives about the same share."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray


def join_groups(count: int, pairs: Iterable[Sequence[int]]) -> NDArray[np.intp]:
    """Return a group for each of `count` items, given the pairs that belong together.

    A group's number is that of its first item. This is union-find with path halving.
    """
    parents = list(range(count))

    def find_first(item: int) -> int:
        """Return the first item of this item's group, and shorten the path to it."""
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for pair in pairs:
        lower, higher = sorted(map(find_first, pair))
        parents[higher] = lower
    return np.array([find_first(item) for item in range(count)], np.intp)


def pair_equal_keys(keys: Iterable[object]) -> list[tuple[int, int]]:
    """Pair each item with the first one that has its key. An empty key pairs with none."""
    first_items: dict[object, int] = {}
    pairs = []
    for item, key in enumerate(keys):
        if not key:
            continue
        first = first_items.setdefault(key, item)
        if first != item:
            pairs.append((first, item))
    return pairs


class Quota:
    """The groups that have been chosen so far, and how many images each class still lacks."""

    def __init__(self, labels: NDArray[np.int64], groups: NDArray[np.intp], share: float) -> None:
        """Start with nothing chosen.

        `labels` and `groups` have each image's class and group, and `share` is the fraction of each
        class to choose.
        """
        self._groups = groups
        self._labels_in_group: dict[int, list[int]] = defaultdict(list)
        self.items_of_class: dict[int, list[int]] = defaultdict(list)
        for item, (group, label) in enumerate(zip(groups.tolist(), labels.tolist(), strict=True)):
            self._labels_in_group[group].append(label)
            self.items_of_class[label].append(item)
        self.wanted: dict[int, int] = {}  # the number of images to choose, by class
        for label, items in self.items_of_class.items():
            at_least_one = max(round(len(items) * share), 1)
            self.wanted[label] = min(at_least_one, len(items) - 1)  # never the whole class
        self.counts: Counter[int] = Counter()  # of the chosen images, by class
        self._chosen: set[int] = set()

    def is_chosen(self) -> NDArray[np.bool_]:
        """Return for each image whether its group has been chosen."""
        return np.isin(self._groups, list(self._chosen))

    def compute_cost(self, group: int) -> float:
        """Return how much further from the wanted counts choosing `group` would lead.

        The measure is the sum over classes of the squared relative error, so a negative cost is an
        improvement. The cost is infinite for a group that is chosen already, or that would leave a
        class no image outside the choice.
        """
        if group in self._chosen:
            return np.inf
        cost = 0.0
        for label, added in Counter(self._labels_in_group[group]).items():
            if self.counts[label] + added == len(self.items_of_class[label]):
                return np.inf
            surplus = self.counts[label] - self.wanted[label]
            # This is (surplus + added)^2 - surplus^2, relative to the wanted number.
            cost += added * (added + 2 * surplus) / self.wanted[label] ** 2
        return cost

    def choose(self, group: int) -> None:
        self._chosen.add(group)
        self.counts.update(self._labels_in_group[group])

    def fill(self, label: int, candidates: Sequence[int]) -> None:
        """Choose among the `candidates` groups, in order, until the class `label` has its share.

        A group is taken only if it brings the counts nearer to the wanted ones. If the class then
        still has no image, it gets the group that costs least.
        """
        for group in candidates:
            if self.counts[label] >= self.wanted[label]:
                break
            if self.compute_cost(group) < 0:
                self.choose(group)
        if candidates and not self.counts[label]:
            cheapest = min(candidates, key=self.compute_cost)
            if self.compute_cost(cheapest) < np.inf:
                self.choose(cheapest)
