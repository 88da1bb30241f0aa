"""What a training and eval both say about the scored images, besides their scores.

A *meter* holds each scored image's result. A calibrated network has a `Confidence`, with its
thresholds. Under --target-recall, an image is *flagged* for a class if its probability reaches that
class's threshold, and an `Outcome` is the recall and the false alarms that this gives.
"""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from common import csv_files, editable_files
from common.images.results.gallery import DrawOverlay
from common.images.splits import Split
from common.run.evaluation_run import EvaluationRun
from pytorch_fixres_npu.engine import report_sections, target_recall
from pytorch_fixres_npu.engine.scores import Meter, MultiLabelMeter, SingleLabelMeter
from pytorch_fixres_npu.engine.target_recall import Mask, Outcome
from pytorch_fixres_npu.modeling.confidence import Confidence

_IMAGE_TABLE = "images.csv"
_DECIMALS = 6


def check_place(out: Path | None) -> None:
    """Refuse an --out in which eval's table would replace a file that the user has edited."""
    if out:
        editable_files.check([out / _IMAGE_TABLE])


class Assessment:
    """A meter's results, read with the thresholds of the network if that is calibrated."""

    def __init__(
        self, meter: Meter, split: Split, classes: Sequence[str], confidence: Confidence | None
    ) -> None:
        self._meter = meter
        self._split = split
        self._classes = classes
        self._is_calibrated = confidence is not None
        self._label_thresholds = confidence.label_thresholds if confidence else None
        self._recall_targets = confidence.recall_targets if confidence else {}
        self.outcomes: dict[str, Outcome] = {}  # of --target-recall, by class
        for index, target in self._recall_targets.items():
            self.outcomes[classes[index]] = target_recall.measure(
                meter.probabilities[:, index], meter.has_label(index), *target
            )

    def list_warnings(self) -> list[str]:
        """Return warnings about target recalls that the scored images refute or cannot confirm."""
        warnings = []
        for name, outcome in self.outcomes.items():
            warnings += target_recall.check_outcome(name, outcome)
        return warnings

    def to_summary(self) -> dict[str, Any]:
        """Return the keys that it adds to summary.json."""
        return asdict(target_recall.OutcomesPart(self.outcomes)) if self.outcomes else {}

    def render_sections(self, draw_overlay: DrawOverlay | None) -> dict[str, str]:
        """Return the report's sections, as HTML under their titles."""
        meter = self._meter
        charts = []
        for index in self._recall_targets:
            name = self._classes[index]
            charts.append(
                report_sections.draw_recall_curve(
                    name, self.outcomes[name], meter.probabilities[:, index], meter.has_label(index)
                )
            )
        sections = report_sections.render_target_recall(self.outcomes, charts)
        if isinstance(meter, MultiLabelMeter):
            return sections | meter.render_sections(
                self._split, self._classes, self._label_thresholds, draw_overlay
            )
        if self._is_calibrated:
            is_right = meter.predicted == meter.labels
            sections |= report_sections.render_acceptance(meter.confidences, is_right)
        return sections | meter.render_sections(self._split, self._classes, draw_overlay)

    def add_to_evaluation(self, run: EvaluationRun) -> None:
        """Give the eval command its warnings and, if it has --out, its table of the images."""
        run.warnings += tuple(self.list_warnings())
        if run.out:
            editable_files.write_or_divert(run.out / _IMAGE_TABLE, self._encode_image_table())

    def _encode_image_table(self) -> bytes:
        """Return the content of a CSV file with a row for each scored image."""
        meter = self._meter
        columns: dict[str, Sequence[csv_files.Cell]] = {"file": self._split.files}
        if isinstance(meter, MultiLabelMeter):
            columns |= self._list_multi_label_columns(meter)
        else:
            columns |= self._list_single_label_columns(meter)
        if self._recall_targets:
            # A class without a target is never flagged.
            thresholds = np.full(len(self._classes), np.inf)
            for index, target in self._recall_targets.items():
                thresholds[index] = target.threshold
            columns["flagged"] = self._join_names(meter.probabilities >= thresholds)
        return csv_files.encode(list(columns), zip(*columns.values(), strict=True))

    def _list_single_label_columns(self, meter: SingleLabelMeter) -> dict[str, list[Any]]:
        """Return the table's columns by title, for images that have one class each.

        `score` is the probability of the predicted class, and `label_score` that of the label.
        """
        return {
            "label": [self._classes[index] for index in meter.labels],
            "predicted": [self._classes[index] for index in meter.predicted],
            "correct": (meter.predicted == meter.labels).tolist(),
            "score": meter.confidences.round(_DECIMALS).tolist(),
            # The loss is -log of the label's probability.
            "label_score": np.exp(-meter.losses).round(_DECIMALS).tolist(),
        }

    def _list_multi_label_columns(self, meter: MultiLabelMeter) -> dict[str, list[Any]]:
        """Return the table's columns by title, for images that may have several labels.

        `correct` needs the whole set of labels to be right. `score` is the highest probability.
        """
        is_predicted = meter.choose_labels(self._label_thresholds)
        return {
            "label": self._join_names(meter.targets),
            "predicted": self._join_names(is_predicted),
            "correct": (is_predicted == meter.targets).all(1).tolist(),
            "score": meter.probabilities.max(1).round(_DECIMALS).tolist(),
        }

    def _join_names(self, is_chosen: Mask) -> list[str]:
        """Return each row's chosen classes, with | between them."""
        return ["|".join(itertools.compress(self._classes, row)) for row in is_chosen]
