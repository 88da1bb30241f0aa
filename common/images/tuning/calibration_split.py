"""The calibration split: training images that take no gradient steps."""

from dataclasses import replace

import numpy as np

from common.images import stratify
from common.images.protocols import ClassifierConfig
from common.images.splits import ImageData

# The split has the usual share of the training images, and at least MIN_IMAGES of them, as far
# as the two upper limits allow.
_USUAL_SHARE = 0.1
MIN_IMAGES = 40
_MAX_SHARE = 0.2
_MAX_IMAGES = 2000


def hold_out(
    config: ClassifierConfig, data: ImageData, usual_share: float = _USUAL_SHARE
) -> ImageData:
    """Return the data with a calibration split, of whole groups and with each class's share.

    A group, such as one patient's images, is never divided. The result's `is_calibration` marks the
    chosen training images, or is None if none could be spared.
    """
    train = data.train
    share = min(max(usual_share, MIN_IMAGES / len(train)), _MAX_SHARE, _MAX_IMAGES / len(train))
    groups = train.get_group_ids()
    # A class of very few images needs them all.
    is_rare = np.bincount(train.labels)[train.labels] < 1 / _MAX_SHARE
    rare_groups = set(groups[is_rare].tolist())
    # A quota chooses groups from a list, in order, until a class has that share.
    quota = stratify.Quota(train.labels, groups, share)
    for label, items in sorted(quota.items_of_class.items()):
        # The group of each of the class's images, in a seeded random order.
        shuffled = groups[np.random.default_rng([config.seed + 1, label]).permutation(items)]
        quota.fill(
            label, [group for group in dict.fromkeys(shuffled.tolist()) if group not in rare_groups]
        )
    chosen = quota.is_chosen()
    return replace(data, is_calibration=chosen if chosen.any() else None)
