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
_WAY_ON = "If the groups are wrong, give the right ones with --group-by."


class History(NamedTuple):
    """What ties each image to a side."""

    has_trained: Mask  # the starting weights; such an image is never held out
    was_training: Mask  # or is like one that was; it is held out only if its class lacks others
    was_held_out: Mask


class Pool(NamedTuple):
    """The images to divide."""

    labels: NDArray[np.int64]
    classes: Sequence[str]
    groups: NDArray[np.intp]
    originals: NDArray[np.intp]  # the same number for copies
    pixel_digests: Sequence[bytes]
    about_groups: str  # a sentence for an error


def _rank_groups(pool: Pool, seed: int) -> dict[int, bytes]:
    """Return a random key for each group. It is one image's, so large groups have no advantage."""
    first_digests: dict[int, bytes] = {}
    for group, digest in zip(pool.groups.tolist(), pool.pixel_digests, strict=True):
        first_digests[group] = min(digest, first_digests.get(group, digest))
    return {g: hashlib.sha256(b"%d %b" % (seed, d)).digest() for g, d in first_digests.items()}


def _choose(pool: Pool, history: History, share: float, seed: int) -> Mask:
    forbidden = set(pool.groups[history.has_trained].tolist())
    avoided = set(pool.groups[history.was_training].tolist()) - forbidden
    quota = stratify.Quota(pool.labels, pool.groups, share)
    ranks = _rank_groups(pool, seed)
    held_before = set(pool.groups[history.was_held_out].tolist()) - forbidden - avoided
    for group in sorted(held_before, key=ranks.__getitem__):
        if quota.cost(group) < np.inf:
            quota.choose(group)
    for label, items in sorted(quota.items_of_class.items()):
        groups = sorted(set(pool.groups[items].tolist()) - forbidden, key=ranks.__getitem__)
        quota.fill(label, [group for group in groups if group not in avoided])
        if quota.counts[label] < quota.wanted[label] / 2 and not history.was_held_out[items].any():
            quota.fill(label, [group for group in groups if group in avoided])
    return quota.is_chosen()


def _require_each_class(pool: Pool, history: History, is_held: Mask) -> None:
    """Refuse a split whose score would lack a class that has two different images."""
    distinct_images = np.bincount(np.unique([pool.labels, pool.originals], axis=1)[0])
    missing = np.flatnonzero((distinct_images > 1) & (np.bincount(pool.labels, is_held) == 0))
    has_groups = len(np.unique(pool.groups)) < len(pool.groups)
    if not (len(missing) or (has_groups and not is_held.any())):
        return
    label = missing[0] if len(missing) else pool.labels[0]
    cause = "are one group, or copies of one another"
    if history.has_trained[pool.labels == label].any():
        cause = "have trained the starting weights, or are related to some that have"
    raise UsageError(
        f"no image of {pool.classes[label]!r} can be held out, since all {cause}. "
        f"{pool.about_groups}\nAdd images of other subjects, or remove the class. {_WAY_ON}"
    )


def choose(pool: Pool, history: History, share: float, seed: int) -> Mask:
    """Return the images to validate on."""
    limit = max(_LARGEST_SHARE, share + 0.1)
    if history.was_held_out.mean() > limit:  # such as an earlier validation split alone
        history = history._replace(was_held_out=np.zeros(len(pool.labels), bool))
    is_held = _choose(pool, history, share, seed)
    _require_each_class(pool, history, is_held)
    has_groups = len(np.unique(pool.groups)) < len(pool.groups)
    if has_groups and (is_held & ~history.was_held_out).mean() > limit:
        raise UsageError(
            f"whole groups would put {is_held.mean():.0%} of the images into the validation split. "
            f"{pool.about_groups}\nAdd images of other subjects. {_WAY_ON}"
        )
    return is_held
