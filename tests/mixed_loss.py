"""The loss of mixed and smoothed labels, from its definition."""

import numpy as np

from common.images.results.scoring import log_softmax


def expected(logits, labels, others, weights, smoothing):
    rows, share = np.eye(logits.shape[1]), np.asarray(weights)[:, None]
    targets = (1 - share) * rows[labels] + share * rows[others]
    targets = (1 - smoothing) * targets + smoothing / len(rows)
    return -(targets * log_softmax(np.asarray(logits))).sum(1).mean()
