"""The rule for labels that are probably wrong, in training and validation images alike.

A model that was not fitted to an image must find another label several times as likely, and must
not merely be at a loss among many classes. A weak model is seldom that sure if it is calibrated.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_ODDS = 4  # a suggestion must be this many times as likely as the label
_LEAST_PROBABILITY = 0.3  # and at least this likely itself


def find_suspects(for_label: NDArray[Any], for_suggestion: NDArray[Any]) -> dict[int, float]:
    """Return the doubted images' margins by their positions, the widest margin first.

    The arrays have each image's probability of its label and of the model's own answer. A margin is
    the answer's lead as a share of the two, which does not shrink with more classes.
    """
    is_doubted = for_suggestion >= np.maximum(_LEAST_ODDS * for_label, _LEAST_PROBABILITY)
    margins = (for_suggestion - for_label) / (for_suggestion + for_label)
    widest_first = np.argsort(-margins, kind="stable").tolist()
    return {item: float(margins[item]) for item in widest_first if is_doubted[item]}
