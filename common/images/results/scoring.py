"""A classifier's exact scores and its predictions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST_CLEAR_LOSS = 0.01  # of top-1
_Z_95 = 1.96  # standard deviations on each side of a 95% interval
METER_COLUMNS = 5  # of `ClassificationMetrics.table`; a subclass may add its own after them


def log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def top5(logits: NDArray[Any]) -> NDArray[np.intp]:
    """Return the best five classes of each row, or all if there are fewer; ties go to the first."""
    return np.argsort(-logits, axis=1, kind="stable")[:, :5]


def balanced_accuracy(labels: NDArray[np.int64], predicted: NDArray[np.int64]) -> float:
    """Return the mean recall of the classes that have images."""
    counts = np.bincount(labels)
    hits = np.bincount(labels, weights=predicted == labels)
    has_images = counts > 0
    return float((hits[has_images] / counts[has_images]).mean())


class ClassificationMetrics:
    """Results by validation example.

    Other ranks' rows are zero, so an all-reduce joins the tables.
    """

    def __init__(self, labels: NDArray[np.int64]) -> None:
        self.labels = labels
        # Times seen, predicted class, in top 5, loss, probability of the predicted class.
        self.table = np.zeros((len(labels), METER_COLUMNS))

    def add(self, items: Sequence[int], logits: NDArray[Any]) -> dict[str, float]:
        """Record a batch's logits and return its scores. `items` are its positions in the split."""
        log_probabilities = log_softmax(logits)
        losses = -log_probabilities[np.arange(len(items)), self.labels[items]]
        return self.add_ranked(items, top5(logits), losses, np.exp(log_probabilities.max(axis=1)))

    def add_ranked(
        self,
        items: Sequence[int],
        best: NDArray[Any],
        losses: NDArray[Any],
        confidences: NDArray[Any] | None = None,
    ) -> dict[str, float]:
        """Record a batch from each example's `best` five classes, and return its scores.

        This serves a classifier that is split over ranks, where no rank has all logits.
        `confidences` has the probability of each example's best class.
        """
        is_in_top5 = (best == self.labels[items][:, None]).any(axis=1)
        if confidences is None:
            confidences = np.full(len(items), np.nan)
        self.table[items, :METER_COLUMNS] += np.column_stack(
            [np.ones(len(items)), best[:, 0], is_in_top5, losses, confidences]
        )
        return self._compute_scores(items)

    def scores(self) -> dict[str, float]:
        """Return top-1, top-5 and the loss over the whole split."""
        assert (self.table[:, 0] == 1).all(), "each example must be scored exactly once"
        return self._compute_scores(range(len(self.labels)))

    def _compute_scores(self, items: Sequence[int]) -> dict[str, float]:
        """Return top-1, top-5 and the mean loss of the examples at these positions."""
        predicted, is_in_top5, losses = self.table[items, 1:4].T
        top1 = (predicted == self.labels[items]).mean()
        return {"top1": float(top1), "top5": float(is_in_top5.mean()), "loss": float(losses.mean())}

    @property
    def predicted(self) -> NDArray[np.int64]:
        return self.table[:, 1].astype(np.int64)

    @property
    def losses(self) -> NDArray[np.float64]:
        return self.table[:, 3]

    @property
    def confidences(self) -> NDArray[np.float64]:
        return self.table[:, 4]


def wilson_interval(share: float, examples: int) -> tuple[float, float]:
    """Return the 95% confidence interval of a share that was measured on that many examples."""
    weight = _Z_95**2 / examples
    centre = share + weight / 2
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (centre - half) / (1 + weight)), min(1.0, (centre + half) / (1 + weight))


def count_examples_to_show(share: float) -> int:
    """Return how many examples, all answered right, show an accuracy above `share`.

    That is where the lower end of their 95% Wilson interval, n / (n + z^2), reaches `share`.
    """
    return math.ceil(_Z_95**2 * share / (1 - share))


def mean_interval(shares: Sequence[float], examples: Sequence[int]) -> tuple[float, float]:
    """Return the 95% interval of the mean of independent shares, such as the classes' recalls.

    On each side, the margins of their Wilson intervals add in squares (Zou et al., 2009). So a
    small class widens the interval, also where all its examples are right.
    """
    lows, highs = np.transpose(list(map(wilson_interval, shares, examples)))
    mean = float(np.mean(shares))
    margin_below = float(np.linalg.norm(lows - shares)) / len(shares)
    margin_above = float(np.linalg.norm(highs - shares)) / len(shares)
    return mean - margin_below, mean + margin_above


def is_clearly_below(top1: float, examples: int, before: float) -> bool:
    """Return whether `top1` is below the score `before` by more than noise and enough to matter.

    `examples` is the number of images on which `top1` was measured.
    """
    _, highest_plausible = wilson_interval(top1, examples)
    return before > max(highest_plausible, top1 + _SMALLEST_CLEAR_LOSS)


def list_predictions(
    files: Sequence[str], logits: NDArray[Any], classes: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the records of predictions.jsonl."""
    rows = zip(files, top5(logits), np.exp(log_softmax(logits)).round(6), strict=True)
    return [
        {"file": file, "classes": [classes[i] for i in best], "scores": scores[best].tolist()}
        for file, best, scores in rows
    ]


def _rank_by_thresholds(
    ranked: list[int], flagged: list[int], recall_thresholds: Sequence[float | None]
) -> list[int]:
    """Return the classes, `ranked` from the likeliest, with the answer moved to the front.

    The answer is the likeliest of the `flagged` classes, which have reached their thresholds. If
    there is none, it is the likeliest class that has no threshold.
    """
    candidates = flagged or [index for index in ranked if recall_thresholds[index] is None]
    if not candidates:
        return ranked
    return [candidates[0], *(index for index in ranked if index != candidates[0])]


def list_calibrated_predictions(
    files: Sequence[str],
    probabilities: NDArray[Any],
    are_unknown: NDArray[np.bool_],
    classes: Sequence[str],
    thresholds: Sequence[float] | None,
    recall_thresholds: Sequence[float | None] | None = None,
) -> list[dict[str, Any]]:
    """Return the records of predictions.jsonl, from calibrated probabilities.

    With `thresholds`, an image has each label whose probability reaches that class's threshold.
    With `recall_thresholds`, an image is flagged for each class in the same way. Where images have
    one label, the flags also decide which class comes first.
    """
    records = []
    for file, row, is_unknown in zip(files, probabilities, are_unknown.tolist(), strict=True):
        ranked = np.argsort(-row, kind="stable").tolist()
        record: dict[str, Any] = {"unknown": is_unknown}
        if thresholds is not None:
            record["labels"] = [classes[i] for i in ranked if row[i] >= thresholds[i]]
        if recall_thresholds is not None:
            limits = [math.inf if limit is None else limit for limit in recall_thresholds]
            flagged = [i for i in ranked if float(row[i]) >= limits[i]]
            record["flagged"] = [classes[i] for i in flagged]
            if thresholds is None:
                ranked = _rank_by_thresholds(ranked, flagged, recall_thresholds)
        best = ranked[:5]
        scores = row[best].astype(float).round(6).tolist()
        records.append(
            {"file": file, "classes": [classes[i] for i in best], "scores": scores, **record}
        )
    return records
