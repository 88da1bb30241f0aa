"""The calibration split: training images that take no gradient steps."""

from dataclasses import replace

import numpy as np

from common.images import stratify
from common.images.protocols import ClassifierConfig
from common.images.splits import ImageData

_SHARE, _LARGEST_SHARE, MIN_IMAGES, _MOST = 0.1, 0.2, 40, 2000


def hold_out(config: ClassifierConfig, data: ImageData) -> ImageData:
    """Keep some training images out of the gradient steps, in whole groups."""
    train = data.train
    share = min(max(_SHARE, MIN_IMAGES / len(train)), _LARGEST_SHARE, _MOST / len(train))
    groups = train.get_group_ids()
    # A class of very few images needs them all.
    is_rare = np.bincount(train.labels)[train.labels] < 1 / _LARGEST_SHARE
    needed = set(groups[is_rare].tolist())
    quota = stratify.Quota(train.labels, groups, share)
    for label, items in sorted(quota.items_of_class.items()):
        shuffled = groups[np.random.default_rng([config.seed + 1, label]).permutation(items)]
        quota.fill(
            label, [group for group in dict.fromkeys(shuffled.tolist()) if group not in needed]
        )
    chosen = quota.is_chosen()
    return replace(data, is_calibration=chosen if chosen.any() else None)
