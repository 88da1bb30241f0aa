"""Scores that unequal classes, several labels and a stated confidence call for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings
from common.images.results import class_report
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split
from common.run import report
from pytorch_fixres_npu.config import Config

_UNEQUAL = 2  # the largest class over the smallest
_BINS = 15

Mask = NDArray[np.bool_]


def are_unequal(labels: NDArray[np.int64]) -> bool:
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() > _UNEQUAL * counts.min())


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def balanced_accuracy(labels: NDArray[np.int64], predicted: NDArray[np.int64]) -> float:
    counts, right = np.bincount(labels), np.bincount(labels, predicted == labels)
    return float((right[counts > 0] / counts[counts > 0]).mean())


def calibration_error(confidences: NDArray[Any], is_right: Mask) -> float:
    """Return the mean gap between confidence and accuracy, over bins of equal width."""
    bins = np.minimum(confidences * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_right)).sum() / len(bins))


def average_precision(outputs: NDArray[Any], is_set: Mask) -> float:
    """Return the mean of the precision at each positive's output, ties included."""
    above_all, above_set = (
        len(own) - np.searchsorted(np.sort(own), outputs[is_set])
        for own in (outputs, outputs[is_set])
    )
    return float((above_set / above_all).mean())


def lead_name(config: Config) -> str:
    if config.multi_label:
        return "mean_ap"
    return "balanced_accuracy" if config.class_balanced else "top1"


def lead_of_validation(config: Config, val: Split) -> str:
    """Return the score that ranks a run's epochs. Top-1 would hide the small classes."""
    aims_at_top1 = (
        "class_balanced" in settings.get_given_names(config) and not config.class_balanced
    )
    if not (config.multi_label or aims_at_top1) and len(val) and are_unequal(val.labels):
        return "balanced_accuracy"
    return lead_name(config)


def lead_score(config: Config, targets: Mask, outputs: NDArray[Any]) -> float:
    """Return the score that `lead_name` names, by which a training takes its decisions."""
    if config.multi_label:
        pairs = zip(outputs.T, targets.T, strict=True)
        return float(np.mean([average_precision(*pair) for pair in pairs if pair[1].any()] or 0))
    labels, predicted = targets.argmax(1), outputs.argmax(1)
    if config.class_balanced:
        return balanced_accuracy(labels, predicted)
    return float((labels == predicted).mean())


class OneLabel(ClassificationMetrics):
    def scores(self) -> dict[str, float]:
        """Balanced accuracy comes first where top-1 would hide the small classes."""
        usual = super().scores()
        balanced = {"balanced_accuracy": balanced_accuracy(self.labels, self.predicted)}
        error = calibration_error(self.confidences, self.predicted == self.labels)
        ordered = balanced | usual if are_unequal(self.labels) else usual | balanced
        return ordered | {"calibration_error": error}

    def sections(self, val: Split, classes: Sequence[str], _thresholds: Any) -> dict[str, str]:
        return class_report.build_sections(self, val, classes)


class SeveralLabels(ClassificationMetrics):
    """Its table has each picture's logits."""

    def __init__(self, config: Config, split: Split, classes: int) -> None:
        self.config, self.targets = config, split.targets(classes)
        self.table = np.zeros((len(split), classes))

    def add(self, items: Sequence[int], logits: NDArray[Any]) -> dict[str, float]:
        self.table[items] = logits
        return {}

    def scores(self) -> dict[str, float]:
        """top1 is how often the likeliest label is one of the picture's."""
        logits, targets = self.table, self.targets
        shares, best = sigmoid(logits).ravel(), logits.argmax(1)
        return {
            "mean_ap": lead_score(self.config, targets, logits),
            "top1": float(targets[np.arange(len(best)), best].mean()),
            "loss": float(np.logaddexp(0, np.where(targets, -logits, logits)).mean()),
            "calibration_error": calibration_error(shares, targets.ravel()),
        }

    def sections(self, _val: Split, classes: Sequence[str], thresholds: Any) -> dict[str, str]:
        rows = []
        columns = zip(classes, sigmoid(self.table).T, self.targets.T, strict=True)
        for index, (name, shares, is_set) in enumerate(columns):
            is_chosen = shares >= (limit := thresholds[index] if thresholds else 0.5)
            hits, count = (is_chosen & is_set).sum(), is_set.sum()
            if count:
                figures = [average_precision(shares, is_set), hits / count]
                figures += [hits / max(is_chosen.sum(), 1), limit]
                rows.append((name, count, *(f"{figure:.3f}" for figure in figures)))
        header = ("label", "examples", "average precision", "recall", "precision", "threshold")
        return {
            "Scores by label": report.format_table(header, sorted(rows, key=lambda row: row[2]))
        }


Meter = OneLabel | SeveralLabels
