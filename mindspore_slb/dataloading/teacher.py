"""--teacher: another app's export, whose answers on each training crop join the labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.deploy.classifier import Classifier
from common.errors import UsageError
from common.images.results.scoring import log_softmax


class Teacher:
    """An exported classifier that has the data's `classes`, in any order. Others are refused."""

    def __init__(self, export: Path, classes: Sequence[str]) -> None:
        self._classifier = Classifier(export, int8=False)
        teacher_classes = self._classifier.classes
        if self._classifier.manifest.network.get("multi_label"):
            raise UsageError(f"{export} gives an image several labels, and this app learns one.")
        unshared_classes = sorted(set(teacher_classes) ^ set(classes))
        if unshared_classes:
            raise UsageError(
                f"{export} and the data differ in their classes, such as {unshared_classes[0]!r}. "
                "A teacher needs the data's own."
            )
        self._output_of_label = [teacher_classes.index(name) for name in classes]

    def compute_targets(
        self, crops: Sequence[NDArray[np.uint8]], labels: NDArray[Any]
    ) -> NDArray[Any]:
        """Return for each crop the mean of its one-hot label and the teacher's probabilities."""
        probabilities = np.exp(log_softmax(self._classifier.logits(crops)))
        sums = probabilities[:, self._output_of_label]  # [crops, classes], in the data's order
        sums[np.arange(len(labels)), labels] += 1  # adds the one-hot labels
        return np.asarray(sums / 2, np.float32)
