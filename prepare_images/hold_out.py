"""Choosing the validation images, where the data has no split of its own.

Whole groups are chosen until each class has its share. They are taken in an order that follows from
the seed and from their pixels alone, so neither names nor other images change a group's place.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.data.seen import Mask
from common.errors import UsageError
from common.images import stratify

DEFAULT_SHARE = 0.2
_LARGEST_SHARE = 0.6  # that whole groups may push the validation split to
_LARGEST_EXCESS = 0.1  # likewise, above a wanted share that is itself large
_REMEDY = "If the groups are wrong, give the right ones with --group-by."


class History(NamedTuple):
    """What ties each image to a split."""

    has_trained: Mask  # it trained the starting weights, so it is never held out
    # It was in an earlier training split, or is like an image that was. It is held out only if its
    # class lacks others.
    was_training: Mask
    was_held_out: Mask


class Pool(NamedTuple):
    """The images to divide."""

    labels: NDArray[np.int64]
    classes: Sequence[str]
    groups: NDArray[np.intp]
    originals: NDArray[np.intp]  # the same number for copies
    pixel_digests: Sequence[bytes]
    about_groups: str  # a sentence for an error

    def has_groups(self) -> bool:
        """Whether any group has more than one image."""
        return len(np.unique(self.groups)) < len(self.groups)


def _draw_sort_keys(pool: Pool, seed: int) -> dict[int, bytes]:
    """Return a pseudo-random key for each group, which sets the order of holding them out.

    It is a hash of the seed and of just one of the group's images, so that large groups are no more
    likely to come first.
    """
    first_digests: dict[int, bytes] = {}
    for group, digest in zip(pool.groups.tolist(), pool.pixel_digests, strict=True):
        first_digests[group] = min(digest, first_digests.get(group, digest))
    return {
        group: hashlib.sha256(b"%d %b" % (seed, digest)).digest()
        for group, digest in first_digests.items()
    }


def _fill_quota(pool: Pool, history: History, share: float, seed: int) -> Mask:
    """Return the images to hold out: first those held out before, then others, class by class.

    Groups that trained the starting weights are never taken. Those that were training data only
    by weaker signs are taken if a new class would otherwise get less than half of its share.
    """
    forbidden = set(pool.groups[history.has_trained].tolist())
    avoided = set(pool.groups[history.was_training].tolist()) - forbidden
    # The quota counts the chosen images of each class against the number that is wanted.
    quota = stratify.Quota(pool.labels, pool.groups, share)
    sort_keys = _draw_sort_keys(pool, seed)
    held_before = set(pool.groups[history.was_held_out].tolist()) - forbidden - avoided
    for group in sorted(held_before, key=sort_keys.__getitem__):
        # The cost is infinite for a group that would leave a class no training image.
        if quota.compute_cost(group) < np.inf:
            quota.choose(group)
    for label, items in sorted(quota.items_of_class.items()):
        groups = sorted(set(pool.groups[items].tolist()) - forbidden, key=sort_keys.__getitem__)
        quota.fill(label, [group for group in groups if group not in avoided])
        is_far_short = quota.counts[label] < quota.wanted[label] / 2
        if is_far_short and not history.was_held_out[items].any():
            quota.fill(label, [group for group in groups if group in avoided])
    return quota.is_chosen()


def _require_each_class(pool: Pool, history: History, is_held: Mask) -> None:
    """Refuse a split whose score would lack a class that has two different images."""
    # The distinct pairs of label and original count each image once, however many copies it has.
    labels_without_copies = np.unique([pool.labels, pool.originals], axis=1)[0]
    distinct_counts = np.bincount(labels_without_copies)
    held_counts = np.bincount(pool.labels, weights=is_held)
    missing_labels = np.flatnonzero((distinct_counts > 1) & (held_counts == 0))
    if len(missing_labels):
        label = missing_labels[0]
    elif pool.has_groups() and not is_held.any():
        label = pool.labels[0]
    else:
        return
    cause = "are one group, or copies of one another"
    if history.has_trained[pool.labels == label].any():
        cause = "have trained the starting weights, or are related to some that have"
    raise UsageError(
        f"no image of {pool.classes[label]!r} can be held out, since all {cause}. "
        f"{pool.about_groups}\nAdd images of other subjects, or remove the class. {_REMEDY}"
    )


def choose(pool: Pool, history: History, share: float, seed: int) -> Mask:
    """Return a mask of the images to validate on: whole groups, about `share` of each class."""
    limit = max(_LARGEST_SHARE, share + _LARGEST_EXCESS)
    # If most images were held out before, as in an old validation split alone, that is ignored.
    if history.was_held_out.mean() > limit:
        history = history._replace(was_held_out=np.zeros(len(pool.labels), bool))
    is_held = _fill_quota(pool, history, share, seed)
    _require_each_class(pool, history, is_held)
    if pool.has_groups() and (is_held & ~history.was_held_out).mean() > limit:
        raise UsageError(
            f"whole groups would put {is_held.mean():.0%} of the images into the validation split. "
            f"{pool.about_groups}\nAdd images of other subjects. {_REMEDY}"
        )
    return is_held
