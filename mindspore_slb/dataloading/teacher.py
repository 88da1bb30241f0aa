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
    def __init__(self, export: Path, classes: Sequence[str]) -> None:
        self._classifier = Classifier(export, int8=False)
        own = self._classifier.classes
        if self._classifier.manifest.network.get("multi_label"):
            raise UsageError(f"{export} gives a picture several labels, and this app learns one.")
        if strangers := sorted(set(own) ^ set(classes)):
            raise UsageError(
                f"{export} and the data differ in their classes, such as {strangers[0]!r}. A "
                "teacher needs the data's own."
            )
        self._columns = [own.index(name) for name in classes]

    def targets(self, views: Sequence[NDArray[np.uint8]], labels: NDArray[Any]) -> NDArray[Any]:
        """Return a row for each crop: half its label, and half the teacher's probabilities."""
        shares = np.exp(log_softmax(self._classifier.logits(views)))[:, self._columns]
        shares[np.arange(len(labels)), labels] += 1
        return np.asarray(shares / 2, np.float32)
