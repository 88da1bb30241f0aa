"""Scores for unequal classes, for several labels and for the quality of probabilities.

The lead score is the one by which a training takes its decisions: mean average precision for
several labels, balanced accuracy for unequal classes, and otherwise top-1.
"""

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

_UNEQUAL_RATIO = 2  # classes are unequal if the largest has over this many times the smallest's
_CALIBRATION_BINS = 15
DEFAULT_THRESHOLD = 0.5  # the probability from which one of several labels counts as predicted

Mask = NDArray[np.bool_]


def has_unequal_classes(labels: NDArray[np.int64]) -> bool:
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() > _UNEQUAL_RATIO * counts.min())


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    """Return the logistic function, in a form that cannot overflow."""
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def balanced_accuracy(labels: NDArray[np.int64], predicted: NDArray[np.int64]) -> float:
    """Return the mean recall of the classes that have images."""
    counts = np.bincount(labels)
    hits = np.bincount(labels, weights=predicted == labels)
    has_images = counts > 0
    return float((hits[has_images] / counts[has_images]).mean())


def calibration_error(confidences: NDArray[Any], is_right: Mask) -> float:
    """Return the mean gap between confidence and accuracy, over bins of equal width."""
    bins = np.minimum(confidences * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_right)).sum() / len(bins))


def _count_at_least(values: NDArray[Any], thresholds: NDArray[Any]) -> NDArray[np.intp]:
    """Return, for each threshold, how many of the values reach it."""
    return len(values) - np.searchsorted(np.sort(values), thresholds)


def average_precision(outputs: NDArray[Any], is_positive: Mask) -> float:
    """Return the mean of the precisions with each positive's output as the threshold."""
    positive_outputs = outputs[is_positive]
    selected = _count_at_least(outputs, thresholds=positive_outputs)
    true_positives = _count_at_least(positive_outputs, thresholds=positive_outputs)
    return float((true_positives / selected).mean())


def name_lead_score(config: Config) -> str:
    """Return the name of the score that the training aims at."""
    if config.multi_label:
        return "mean_ap"
    return "balanced_accuracy" if config.class_balanced else "top1"


def name_validation_lead(config: Config, val: Split) -> str:
    """Return the name of the score that ranks a run's epochs.

    Top-1 would hide the small classes of an unequal split, so there it leads only if the user has
    turned --class-balanced off.
    """
    aims_at_top1 = (
        "class_balanced" in settings.get_given_names(config) and not config.class_balanced
    )
    if config.multi_label or aims_at_top1:
        return name_lead_score(config)
    if len(val) and has_unequal_classes(val.labels):
        return "balanced_accuracy"
    return name_lead_score(config)


def compute_lead_score(config: Config, targets: Mask, outputs: NDArray[Any]) -> float:
    """Return the score that `name_lead_score` names. Both arrays are [images, classes]."""
    if config.multi_label:
        precisions = [
            average_precision(class_outputs, is_positive)
            for class_outputs, is_positive in zip(outputs.T, targets.T, strict=True)
            if is_positive.any()
        ]
        return float(np.mean(precisions)) if precisions else 0.0
    labels = targets.argmax(1)
    predicted = outputs.argmax(1)
    if config.class_balanced:
        return balanced_accuracy(labels, predicted)
    return float((labels == predicted).mean())


class SingleLabelMeter(ClassificationMetrics):
    """Collects the results of images that each have one class."""

    def scores(self) -> dict[str, float]:
        """Return the scores. Balanced accuracy comes first where top-1 would hide small classes."""
        usual = super().scores()
        balanced = {"balanced_accuracy": balanced_accuracy(self.labels, self.predicted)}
        error = calibration_error(self.confidences, self.predicted == self.labels)
        ordered = balanced | usual if has_unequal_classes(self.labels) else usual | balanced
        return ordered | {"calibration_error": error}

    def sections(self, val: Split, classes: Sequence[str], _thresholds: Any) -> dict[str, str]:
        """Return the report's sections about the classes, as HTML under their titles."""
        return class_report.build_sections(self, val, classes)


class MultiLabelMeter(ClassificationMetrics):
    """Collects the results of images that may have several labels. `table` has their logits."""

    def __init__(self, config: Config, split: Split, classes: int) -> None:
        self.config = config
        self.targets = split.targets(classes)
        self.table = np.zeros((len(split), classes))

    def add(self, items: Sequence[int], logits: NDArray[Any]) -> dict[str, float]:
        self.table[items] = logits
        return {}

    def scores(self) -> dict[str, float]:
        """Return the scores. Here top1 is how often the likeliest label is one of the image's."""
        logits = self.table
        targets = self.targets
        is_likeliest_right = targets[np.arange(len(logits)), logits.argmax(1)]
        cross_entropies = np.logaddexp(0, np.where(targets, -logits, logits))
        return {
            "mean_ap": compute_lead_score(self.config, targets, logits),
            "top1": float(is_likeliest_right.mean()),
            "loss": float(cross_entropies.mean()),
            "calibration_error": calibration_error(sigmoid(logits).ravel(), targets.ravel()),
        }

    def sections(self, _val: Split, classes: Sequence[str], thresholds: Any) -> dict[str, str]:
        """Return the report's table of the labels that occur, the worst first, under its title."""
        rows = []
        columns = zip(classes, sigmoid(self.table).T, self.targets.T, strict=True)
        for index, (name, probabilities, is_positive) in enumerate(columns):
            positives = is_positive.sum()
            if not positives:
                continue
            threshold = thresholds[index] if thresholds else DEFAULT_THRESHOLD
            is_predicted = probabilities >= threshold
            hits = (is_predicted & is_positive).sum()
            recall = hits / positives
            precision = hits / max(is_predicted.sum(), 1)
            figures = [average_precision(probabilities, is_positive), recall, precision, threshold]
            rows.append((name, positives, *(f"{figure:.3f}" for figure in figures)))
        header = ("label", "examples", "average precision", "recall", "precision", "threshold")
        rows.sort(key=lambda row: row[header.index("average precision")])
        return {"Scores by label": report.format_table(header, rows)}


Meter = SingleLabelMeter | MultiLabelMeter
