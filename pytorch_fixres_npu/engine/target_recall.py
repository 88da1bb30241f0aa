"""--target-recall: a threshold at which a class's images are caught, and what it reaches.

An image is *flagged* for a class if its probability of that class reaches the class's threshold.
A *false alarm* is a flagged image that is not of that class.

*Out-of-fold* probabilities come from classifiers that were not fitted to those training images. A
calibrated network's `Confidence` stores its thresholds.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings
from common.data.names import NameIndex
from common.errors import UsageError
from common.images.results.scoring import count_examples_to_show, wilson_interval
from common.images.splits import ImageData
from pytorch_fixres_npu.engine.out_of_fold import OutOfFold
from pytorch_fixres_npu.modeling.confidence import Confidence, RecallTarget

Mask = NDArray[np.bool_]

# A class's name may have commas and equals signs, so a target ends only after its number.
_TARGET = re.compile(r"(?P<name>.+?)=\s*(?P<recall>\d*\.?\d+)\s*(?:,|\Z)", re.DOTALL)
_DEFAULT_THRESHOLD = 0.5  # where no image of the class could be predicted out of fold


def _parse(text: str) -> dict[str, float]:
    """Return the recalls in a text such as "crack=0.95,dent=0.9", by the names as typed."""
    matches = list(_TARGET.finditer(text))
    if not matches or matches[-1].end() != len(text):
        raise UsageError(f"--target-recall takes CLASS=RECALL, such as defect=0.95, not {text!r}.")
    recalls = {}
    for match in matches:
        name = match["name"].strip()
        recall = float(match["recall"])
        if not 0 < recall < 1:
            raise UsageError(
                f"--target-recall takes a fraction above 0 and below 1, such as {name}=0.95, not "
                f"{match['recall']}."
            )
        if name in recalls:
            raise UsageError(f"--target-recall names {name} twice. Keep one.")
        recalls[name] = recall
    return recalls


def find_targets(text: str, data: ImageData) -> dict[int, float]:
    """Return the recalls of --target-recall by class index. Refuse a class without images."""
    classes = data.classes
    class_sizes = data.train.counts(len(classes))
    index = NameIndex(classes)
    recalls = {}
    for name, recall in _parse(text).items():
        position = index.find(name)
        if position is None:
            hint = settings.suggest_nearest(name, classes)
            raise UsageError(
                f"--target-recall names {name!r}, which is not one of the {len(classes)} classes "
                f"({', '.join(classes[:3])}, ...).{hint}"
            )
        if not class_sizes[position]:
            raise UsageError(f"--target-recall names {name!r}, which has no training images.")
        if position in recalls:
            raise UsageError(f"--target-recall names {classes[position]} twice. Keep one.")
        recalls[position] = recall
    return recalls


def format_targets(confidence: Confidence, classes: Sequence[str]) -> str | None:
    """Return the --target-recall that a network's thresholds were chosen for, if any."""
    targets = confidence.recall_targets.items()
    return ",".join(f"{classes[index]}={target.recall}" for index, target in targets) or None


def _count_allowed_misses(examples: int, recall: float) -> int:
    """Return how many examples may lie below the threshold, or -1 if they are too few to tell.

    A new image is equally likely to fall into each of the `examples + 1` gaps between the sorted
    examples. So a threshold with m examples below it misses (m + 1) / (examples + 1) on average,
    as in conformal prediction.
    """
    return math.floor(round((examples + 1) * (1 - recall), 9)) - 1


def choose_threshold(probabilities: NDArray[Any], is_positive: Mask, recall: float) -> float:
    """Return a threshold with that recall on average, from one class's out-of-fold probabilities.

    The highest such threshold is lowered as far as that costs no further false alarm, to the
    middle of a gap. So where the classes are well apart, no image is missed on purpose.
    """
    positives = np.sort(probabilities[is_positive]).astype(float)
    if not len(positives):
        return _DEFAULT_THRESHOLD
    # `highest` just reaches the recall. Below it, the next image of another class bounds the gap.
    highest = positives[max(0, _count_allowed_misses(len(positives), recall))]
    negatives = probabilities[~is_positive].astype(float)
    next_false_alarm = negatives[negatives < highest].max(initial=0)
    lowest_caught = positives[positives > next_false_alarm].min(initial=highest)
    return float(next_false_alarm + lowest_caught) / 2


def add_thresholds(
    confidence: Confidence, recalls: Mapping[int, float], out_of_fold: OutOfFold
) -> Confidence:
    """Return `confidence` with a threshold for each of the `recalls`, which are by class index."""
    targets = {}
    for index, recall in recalls.items():
        probabilities = out_of_fold.probabilities[:, index]
        threshold = choose_threshold(probabilities, out_of_fold.targets[:, index], recall)
        targets[index] = RecallTarget(recall, threshold)
    return confidence.with_recall_targets(targets)


@dataclass(frozen=True)
class Share:
    """Flagged images among `examples`. Without examples, there is no rate."""

    flagged: int
    examples: int
    rate: float | None
    interval: tuple[float, float] | None  # of 95%

    def describe(self) -> str:
        if self.rate is None or self.interval is None:
            return "not measured"
        low, high = self.interval
        return f"{self.rate:.3f} ({self.flagged} of {self.examples}; {low:.3f} to {high:.3f})"


def _count_share(is_flagged: Mask) -> Share:
    flagged = int(is_flagged.sum())
    examples = len(is_flagged)
    if not examples:
        return Share(flagged, examples, rate=None, interval=None)
    rate = flagged / examples
    return Share(flagged, examples, rate, wilson_interval(rate, examples))


@dataclass(frozen=True)
class Outcome:
    """What a class's threshold reaches on the scored images. The summary stores it."""

    target: float
    threshold: float
    recall: Share
    false_alarms: Share
    is_confirmed: bool  # whether all of the recall's interval reaches the target


@dataclass(frozen=True)
class OutcomesPart:
    """The key of summary.json that has each class's outcome."""

    target_recall: dict[str, Outcome] = field(default_factory=dict)


def measure(
    probabilities: NDArray[Any], is_positive: Mask, target: float, threshold: float
) -> Outcome:
    """Return what the threshold reaches, given each scored image's probability of the class."""
    is_flagged = probabilities >= threshold
    recall = _count_share(is_flagged[is_positive])
    false_alarms = _count_share(is_flagged[~is_positive])
    is_confirmed = recall.interval is not None and recall.interval[0] >= target
    return Outcome(target, threshold, recall, false_alarms, is_confirmed)


def check_training_examples(
    confidence: Confidence, out_of_fold: OutOfFold, classes: Sequence[str]
) -> list[str]:
    """Return a warning for each threshold that was chosen on too few images for its recall."""
    warnings = []
    for index, (recall, _threshold) in confidence.recall_targets.items():
        examples = int(out_of_fold.targets[:, index].sum())
        if _count_allowed_misses(examples, recall) < 0:
            # The fewest examples n with n / (n + 1) >= recall.
            needed = math.ceil(round(recall / (1 - recall), 9))
            warnings.append(
                f"the threshold of {classes[index]} rests on {examples} training images that the "
                f"model was not fitted to, too few to promise a recall of {recall:g}. That takes "
                f"at least {needed}."
            )
    return warnings


def check_outcome(name: str, outcome: Outcome) -> list[str]:
    """Return a warning if the scored images refute the target, or are too few to confirm it."""
    recall = outcome.recall
    # Even the upper end of the 95% interval is below the target.
    if recall.interval and recall.interval[1] < outcome.target:
        return [
            f"the recall of {name} is {recall.describe()}, clearly below the target of "
            f"{outcome.target:g}. These images differ from the training images, or the training "
            "has repeated shots of one object that --group-by should name."
        ]
    needed = count_examples_to_show(outcome.target)
    if recall.examples >= needed:
        return []
    return [
        f"{recall.examples} scored images of {name} are too few to promise a recall of "
        f"{outcome.target:g}. That takes {needed} if none is missed, and more for each miss."
    ]


def describe(outcomes: Mapping[str, Outcome]) -> str:
    """Return a line for each class, for the terminal."""
    return "".join(
        f"Flagging {name} from a probability of {outcome.threshold:.3g}: recall "
        f"{outcome.recall.describe()}, false alarms {outcome.false_alarms.describe()}\n"
        for name, outcome in outcomes.items()
    )
