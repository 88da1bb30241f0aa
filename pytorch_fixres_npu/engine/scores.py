"""Scores for unequal classes, for several labels and for the quality of probabilities.

The lead score is the one by which a training takes its decisions: mean average precision for
several labels, balanced accuracy for unequal classes, and otherwise top-1.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings
from common.images.results import class_report, gallery
from common.images.results.scoring import (
    METER_COLUMNS,
    ClassificationMetrics,
    balanced_accuracy,
    log_softmax,
    mean_interval,
)
from common.images.splits import Split
from common.run import report
from pytorch_fixres_npu.config import Config

_UNEQUAL_RATIO = 2  # classes are unequal if the largest has over this many times the smallest's
_CALIBRATION_BINS = 15
_IMAGES_SHOWN = 16
DEFAULT_THRESHOLD = 0.5  # the probability from which one of several labels counts as predicted

Mask = NDArray[np.bool_]
HeatMaps = dict[int, NDArray[Any]]  # by position in the split, of the images that this rank scored


def has_unequal_classes(labels: NDArray[np.int64]) -> bool:
    _, counts = np.unique(labels, return_counts=True)
    return bool(counts.max() > _UNEQUAL_RATIO * counts.min())


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    """Return the logistic function, in a form that cannot overflow."""
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def calibration_error(confidences: NDArray[Any], is_right: Mask) -> float:
    """Return the mean gap between confidence and accuracy, over bins of equal width."""
    bins = np.minimum(confidences * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    summed_gap_by_bin = np.bincount(bins, confidences - is_right)
    return float(np.abs(summed_gap_by_bin).sum() / len(bins))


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

    def __init__(self, labels: NDArray[np.int64], probability_columns: int = 0) -> None:
        """`probability_columns` is the number of classes if all probabilities are to be kept."""
        super().__init__(labels)
        # A row for each image: the base class's results, and then any probabilities.
        self.table = np.zeros((len(labels), METER_COLUMNS + probability_columns))
        self.heat_maps: HeatMaps = {}

    @property
    def probabilities(self) -> NDArray[np.float64]:
        return self.table[:, METER_COLUMNS:]

    def has_label(self, index: int) -> Mask:
        """Return whether each image is of that class."""
        return np.asarray(self.labels == index)

    def add(self, items: Sequence[int], logits: NDArray[Any]) -> dict[str, float]:
        if self.probabilities.size:
            self.probabilities[items] = np.exp(log_softmax(logits))
        return super().add(items, logits)

    def scores(self) -> dict[str, float]:
        """Return the scores. Balanced accuracy comes first where top-1 would hide small classes."""
        usual = super().scores()
        balanced = {"balanced_accuracy": balanced_accuracy(self.labels, self.predicted)}
        error = calibration_error(self.confidences, self.predicted == self.labels)
        ordered = balanced | usual if has_unequal_classes(self.labels) else usual | balanced
        return ordered | {"calibration_error": error}

    def render_sections(
        self, val: Split, classes: Sequence[str], draw_overlay: gallery.DrawOverlay | None
    ) -> dict[str, str]:
        """Return the report's sections about the classes, as HTML under their titles."""
        return class_report.build_sections(self, val, classes, draw_overlay)


class MultiLabelMeter(ClassificationMetrics):
    """Collects the results of images that may have several labels. `table` has their logits."""

    def __init__(self, config: Config, split: Split, classes: int) -> None:
        self.config = config
        self.targets = split.targets(classes)
        self.table = np.zeros((len(split), classes))
        self.heat_maps: HeatMaps = {}

    @property
    def probabilities(self) -> NDArray[np.float64]:
        return sigmoid(self.table)

    def has_label(self, index: int) -> Mask:
        """Return whether each image has that label."""
        return self.targets[:, index]

    def choose_labels(self, thresholds: Sequence[float] | None) -> Mask:
        """Return whether each label of each image reaches its threshold."""
        return self.probabilities >= np.array(thresholds or DEFAULT_THRESHOLD)

    def add(self, items: Sequence[int], logits: NDArray[Any]) -> dict[str, float]:
        self.table[items] = logits
        return {}

    def scores(self) -> dict[str, float]:
        """Return the scores. Here top1 is how often the likeliest label is one of the image's."""
        logits = self.table
        targets = self.targets
        is_likeliest_right = targets[np.arange(len(logits)), logits.argmax(1)]
        # -log(sigmoid(logit)) for an image's labels, and -log(1 - sigmoid(logit)) for the others.
        cross_entropies = np.logaddexp(0, np.where(targets, -logits, logits))
        return {
            "mean_ap": compute_lead_score(self.config, targets, logits),
            "top1": float(is_likeliest_right.mean()),
            "loss": float(cross_entropies.mean()),
            "calibration_error": calibration_error(sigmoid(logits).ravel(), targets.ravel()),
        }

    def render_sections(
        self,
        val: Split,
        classes: Sequence[str],
        thresholds: Sequence[float] | None,
        draw_overlay: gallery.DrawOverlay | None,
    ) -> dict[str, str]:
        """Return the report's sections about the labels, as HTML under their titles."""
        sections = {
            report.SCORE_TILES: class_report.format_score_tiles(
                self.scores(), self._compute_interval()
            ),
            "Scores by label": self._format_label_scores(classes, thresholds),
        }
        if figures := self._describe_worst_images(classes, thresholds):
            sections["Hardest examples"] = gallery.format_gallery(val, figures, draw_overlay)
        return sections

    def _compute_interval(self) -> tuple[float, float]:
        """Return the 95% interval of the mean average precision.

        A label's average precision varies about as a share of its images does (Boyd et al., 2013).
        """
        counts = self.targets.sum(0)
        present = np.flatnonzero(counts)
        if not len(present):
            return 0.0, 1.0
        precisions = [average_precision(self.table[:, i], self.targets[:, i]) for i in present]
        return mean_interval(precisions, counts[present].tolist())

    def _describe_worst_images(
        self, classes: Sequence[str], thresholds: Sequence[float] | None
    ) -> list[gallery.Figure]:
        """Return figures of the images with a wrong set of labels, the surest mistake first."""

        def join_names(is_chosen: Mask) -> str:
            return ", ".join(itertools.compress(classes, is_chosen)) or "no label"

        is_predicted = self.choose_labels(thresholds)
        wrong = np.flatnonzero((is_predicted != self.targets).any(1))
        largest_errors = np.abs(self.probabilities - self.targets).max(1)
        worst = wrong[np.argsort(-largest_errors[wrong], kind="stable")][:_IMAGES_SHOWN]
        return [
            gallery.Figure(
                item, join_names(self.targets[item]), f"taken for {join_names(is_predicted[item])}"
            )
            for item in worst.tolist()
        ]

    def _format_label_scores(
        self, classes: Sequence[str], thresholds: Sequence[float] | None
    ) -> str:
        """Return a table of the labels that occur, the worst first."""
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
        return report.format_table(header, rows)


Meter = SingleLabelMeter | MultiLabelMeter


def create_meter(config: Config, split: Split, classes: int) -> Meter:
    """Return an empty meter. It keeps every class's probabilities only where they are needed."""
    if config.multi_label:
        return MultiLabelMeter(config, split, classes)
    return SingleLabelMeter(split.labels, classes if config.target_recall else 0)
