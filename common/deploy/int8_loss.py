"""Running an ONNX file on labelled images, and telling what its INT8 form has lost.

A *calibrated* file has two outputs besides its logits: probabilities, and whether the image is
*unknown*, which means like no training image.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.deploy.inference import PROBABILITIES, UNKNOWN, Inference
from common.images.results.scoring import ClassificationMetrics, balanced_accuracy, is_clearly_below
from common.images.splits import Split

NOTABLE_LOSS = 0.01  # of top-1 or of balanced accuracy
_NOTABLE_PROBABILITY_SHIFT = 0.05  # the share of an image's probability that moves, on average
_NOTABLE_UNKNOWN_CHANGE = 0.02  # in the share of the images that are unknown
_IMAGES_PER_HEARTBEAT = 256
_DIGITS = 9  # to which a difference is rounded, so that one of exactly a limit does not exceed it

MakeMeter = Callable[[NDArray[np.int64]], ClassificationMetrics]  # from the labels


class Answers(NamedTuple):
    """A file's results on a split. The arrays are empty unless the file is calibrated."""

    meter: ClassificationMetrics
    probabilities: NDArray[Any]
    are_unknown: NDArray[np.bool_]

    @property
    def is_calibrated(self) -> bool:
        return len(self.are_unknown) > 0

    @property
    def top1(self) -> float:
        return self.meter.scores()["top1"]

    @property
    def balanced_accuracy(self) -> float:
        return balanced_accuracy(self.meter.labels, self.meter.predicted)


def collect_answers(
    path: Path, inference: Inference, split: Split, make_meter: MakeMeter = ClassificationMetrics
) -> Answers:
    """Run an ONNX file on a split, and return its scores and any calibrated outputs."""
    from common.deploy.classifier import Session

    session = Session(path, inference)
    meter = make_meter(split.labels)
    probabilities = []
    are_unknown = []
    for start in range(0, len(split), _IMAGES_PER_HEARTBEAT):
        watchdog.heartbeat()
        items = range(start, min(start + _IMAGES_PER_HEARTBEAT, len(split)))
        logits = []
        for outputs, _size in session.run(partial(split.image, item) for item in items):
            logits.append(outputs[session.output_names[0]])
            if UNKNOWN in outputs:
                probabilities.append(outputs[PROBABILITIES])
                are_unknown.append(outputs[UNKNOWN])
        meter.add(items, np.array(logits))
    return Answers(meter, np.array(probabilities), np.array(are_unknown, bool))


def _exceeds(difference: float, limit: float, one_image: float) -> bool:
    """Return whether a difference is over its `limit` and also over `one_image`.

    That is the difference that a single image makes, which may be a borderline case.
    """
    return round(difference - max(limit, one_image), _DIGITS) > 0


def find_faults(in_float: Answers, in_int8: Answers) -> list[str]:
    """Return, in words, each way in which the INT8 file is too poor to keep.

    A plain file is too poor if it has lost more top-1 than chance explains. One with calibrated
    outputs must also keep the small classes, the probabilities and the share of unknown images.
    """
    labels = in_float.meter.labels
    top1_fault = f"top1 is {in_int8.top1:.4f}, against {in_float.top1:.4f} in float"
    if not in_float.is_calibrated:
        return [top1_fault] if is_clearly_below(in_int8.top1, len(labels), in_float.top1) else []

    faults = []
    one_image = 1 / len(labels)
    if _exceeds(in_float.top1 - in_int8.top1, NOTABLE_LOSS, one_image):
        faults.append(top1_fault)
    _, class_sizes = np.unique(labels, return_counts=True)
    # What one image of the smallest class adds to the balanced accuracy.
    one_rare_image = 1 / (len(class_sizes) * class_sizes.min())
    balanced_loss = in_float.balanced_accuracy - in_int8.balanced_accuracy
    if _exceeds(balanced_loss, NOTABLE_LOSS, one_rare_image):
        faults.append(
            f"balanced accuracy is {in_int8.balanced_accuracy:.4f}, against "
            f"{in_float.balanced_accuracy:.4f} in float"
        )
    shift = measure_probability_shift(in_float, in_int8)
    if not shift <= _NOTABLE_PROBABILITY_SHIFT:  # written so that NaN fails too
        faults.append(f"the probabilities are off by {shift:.2f} on average")
    float_unknown = in_float.are_unknown.mean()
    int8_unknown = in_int8.are_unknown.mean()
    if _exceeds(abs(int8_unknown - float_unknown), _NOTABLE_UNKNOWN_CHANGE, one_image):
        faults.append(f"{int8_unknown:.1%} are unknown, against {float_unknown:.1%} in float")
    return faults


def measure_probability_shift(in_float: Answers, in_int8: Answers) -> float:
    """Return the share of an image's probability that has gone to other classes, on average."""
    # What leaves one class arrives at another, so the sum over the classes counts it twice.
    return float(np.abs(in_float.probabilities - in_int8.probabilities).sum(1).mean() / 2)


def is_next_to_nothing(in_float: Answers, in_int8: Answers) -> bool:
    """Return whether so little is lost that no slower method need be tried."""
    is_close = in_float.top1 - in_int8.top1 <= NOTABLE_LOSS / 2
    return is_close and not find_faults(in_float, in_int8)


def describe(in_float: Answers, in_int8: Answers) -> str:
    """Return the two files' scores side by side."""
    change = "lost" if in_float.top1 >= in_int8.top1 else "gained"
    text = (
        f"top1 {in_int8.top1:.4f} in INT8 and {in_float.top1:.4f} in float, on "
        f"{len(in_float.meter.labels)} images: it {change} {abs(in_float.top1 - in_int8.top1):.4f}."
    )
    if in_float.is_calibrated:
        text += (
            f"\nBalanced accuracy is {in_int8.balanced_accuracy:.4f} against "
            f"{in_float.balanced_accuracy:.4f}, and {in_int8.are_unknown.mean():.1%} of the images "
            f"are unknown against {in_float.are_unknown.mean():.1%}. The probabilities are off by "
            f"{measure_probability_shift(in_float, in_int8):.3f} on average."
        )
    return text
