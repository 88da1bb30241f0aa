"""The keys that every classifier app adds to the manifest of an export."""

from dataclasses import dataclass
from typing import Any

from common.deploy.inference import Inference
from common.manifests import Manifest


@dataclass(frozen=True)
class Confidence:
    """A second ONNX file, from pixels to calibrated probabilities and to `unknown`."""

    file: str
    thresholds: list[float] | None  # for each class, if an image may have several labels
    # For each class, the probability from which an image is flagged, if the class has one.
    recall_thresholds: list[float | None] | None = None
    # Whether the float file reads its weights from this one. It then has the same outputs too.
    holds_weights: bool = False


@dataclass(frozen=True)
class ClassifierPart:
    inference: Inference
    confidence: Confidence | None = None
    has_heads: bool = False  # whether heads on the backbone give the logits, and a heat map
    int8: dict[str, Any] | None = None  # the scores that export --int8 has measured


def is_classifier(manifest: Manifest) -> bool:
    """Return whether the manifest is a classifier's, since only those store `inference`."""
    return "inference" in manifest.stored
