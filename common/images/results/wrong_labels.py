"""The rule for labels that are probably wrong, in training and validation images alike.

A model that was not fitted to an image must find another label several times as likely, and must
not merely be at a loss among many classes. A weak model is seldom that sure if it is calibrated.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_ODDS = 4  # a suggestion must be this many times as likely as the label
_LEAST_PROBABILITY = 0.3  # and at least this likely itself
# A model that agrees with this share of the labels seldom errs, and is believed at lower odds.
_STRONG_AGREEMENT = 0.8
_LEAST_ODDS_IF_STRONG = 3


def find_suspects(for_label: NDArray[Any], for_suggestion: NDArray[Any]) -> dict[int, float]:
    """Return the doubted images' margins by their positions, the widest margin first.

    The arrays have each image's probability of its label and of the model's own answer. A margin is
    the answer's lead as a share of the two, which does not shrink with more classes.
    """
    agreements = np.count_nonzero(for_label >= for_suggestion)
    is_strong = agreements >= _STRONG_AGREEMENT * len(for_label)
    least_odds = _LEAST_ODDS_IF_STRONG if is_strong else _LEAST_ODDS
    is_doubted = for_suggestion >= np.maximum(least_odds * for_label, _LEAST_PROBABILITY)
    margins = (for_suggestion - for_label) / (for_suggestion + for_label)
    widest_first = np.argsort(-margins, kind="stable").tolist()
    return {item: float(margins[item]) for item in widest_first if is_doubted[item]}
