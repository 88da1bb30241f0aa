"""A warm start's scores beside its parent's, and the decisions that follow from them.

The *parent* is the network that a warm start begins from. Every decision is made on a sample of the
training cases, the *trial cases*, so that the held-out cases give an unbiased score.

A table of Dice has a row for each case and a column for each foreground label of the task. It holds
NaN where there is no score, as for a label that the parent does not know.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from common.data import digests
from common.run import report
from tensorflow_vnet.dataloading.task import Case
from tensorflow_vnet.deploy.records import DiceByCase
from tensorflow_vnet.engine import intervals
from tensorflow_vnet.engine.intervals import Difference

Floats = NDArray[np.float64]

MEAN = "mean_dice"
_MIN_RATE_FACTOR = 0.1  # the usual one for fine-tuning
_MIN_USEFUL_DICE = 0.2
# A loss of Dice counts as clear beyond these, if its 95% interval also lies below 0.
_MAX_MEAN_LOSS = 0.02
_MAX_LABEL_LOSS = 0.1


@dataclass(frozen=True)
class Comparison:
    """One score of the parent and of the trained network, on the same cases."""

    parent: float
    trained: float
    difference: Difference

    def __str__(self) -> str:
        return (
            f"{self.parent:.4f} -> {self.trained:.4f} "
            f"({self.difference.mean:+.4f}, 95% interval {self.difference.format_interval()})"
        )

    def has_lost(self, margin: float) -> bool:
        """Return whether the score fell by more than `margin`, and by more than chance explains."""
        interval = self.difference.interval
        return self.difference.mean < -margin and (interval is None or interval[1] < 0)


def store(cases: Sequence[Case], dice: Floats) -> DiceByCase:
    """Return a table of Dice as a manifest holds it: by the cases' contents, without names."""
    return {
        digests.hash_text(case.digest): [None if np.isnan(score) else score for score in row]
        for case, row in zip(cases, dice.tolist(), strict=True)
    }


def look_up(stored: DiceByCase, case_digests: Sequence[str], label_count: int) -> Floats:
    """Return the table of Dice for the cases of these digests, with `label_count` columns."""
    unscored = [None] * label_count
    rows = [stored.get(digests.hash_text(digest), unscored) for digest in case_digests]
    return np.array(rows, np.float64).reshape(len(rows), label_count)


def is_stored(stored: DiceByCase, case: Case) -> bool:
    """Return whether a case is among those that were scored, even if it has no label."""
    return digests.hash_text(case.digest) in stored


def _average_by_label(dice: Floats) -> Floats:
    """Return the mean of each column that has a score."""
    return np.asarray(np.nanmean(dice[:, np.isfinite(dice).any(0)], axis=0))


def is_useful(parent_dice: Floats) -> bool:
    """Return whether the parent finds any of the task's labels."""
    return bool((_average_by_label(parent_dice) >= _MIN_USEFUL_DICE).any())


def count_identical_masks(parent_dice: Floats) -> int:
    """Count the masks that equal the parent's predictions, as those whose header was lost do."""
    has_score = np.isfinite(parent_dice)
    return int((has_score.any(1) & ((parent_dice == 1) | ~has_score).all(1)).sum())


def choose_rate_factor(parent_dice: Floats, new_label_count: int) -> float:
    """Return the factor on the learning rate: the share of the task that is still to be learnt.

    That is one minus the parent's mean Dice, in which each new label counts as 0. So a good parent
    is changed gently, and one that knows nothing of the task trains like a new network.
    """
    by_label = [*_average_by_label(parent_dice), *[0.0] * new_label_count]
    mean_dice = float(np.mean(by_label or [0.0]))
    return round(max(_MIN_RATE_FACTOR, 1 - mean_dice), 2)


def compare(
    parent_dice: Floats, trained_dice: Floats, patients: Sequence[str], names: Sequence[str]
) -> dict[str, Comparison]:
    """Compare the mean Dice and each label's, over the cases and labels that the parent has scored.

    `names` has the name of each column. The keys are `MEAN` and "dice.NAME".
    """
    has_score = np.isfinite(parent_dice)
    is_label_known = has_score.any(0)
    # The parent also has no Dice where it rightly finds nothing. False positives there must count.
    has_no_hit = ~(trained_dice[:, is_label_known] > 0).any(1)
    is_compared = np.outer(has_score.any(1) | has_no_hit, is_label_known)
    trained_dice = np.where(is_compared, trained_dice, np.nan)
    columns_by_score = {MEAN: slice(None)}
    for column, name in enumerate(names):
        columns_by_score[f"dice.{name}"] = slice(column, column + 1)
    comparisons = {}
    for score, columns in columns_by_score.items():
        before = parent_dice[:, columns]
        after = trained_dice[:, columns]
        if difference := intervals.estimate_difference(after, before, patients):
            parent_mean = float(_average_by_label(before).mean())
            comparisons[score] = Comparison(parent_mean, parent_mean + difference.mean, difference)
    return comparisons


def find_clear_loss(comparisons: Mapping[str, Comparison]) -> str | None:
    """Describe the first score in which the network is clearly worse than its parent, if any."""
    for score, comparison in comparisons.items():
        max_loss = _MAX_MEAN_LOSS if score == MEAN else _MAX_LABEL_LOSS
        if comparison.has_lost(max_loss):
            return f"{score} {comparison}"
    return None


def describe_parent(parent_dice: Floats, names: Sequence[str]) -> str:
    """Return a line with the parent's Dice on the held-out cases."""
    has_score = np.isfinite(parent_dice)
    if not has_score.any():
        return "The parent has no score here: it cannot read these scans, or knows no label."
    means = _average_by_label(parent_dice)
    scored_names = np.array(names)[has_score.any(0)]
    by_label = ", ".join(f"{n} {mean:.4f}" for n, mean in zip(scored_names, means, strict=True))
    cases = has_score.any(1).sum()
    return f"The parent on {cases} held-out cases: {MEAN} {means.mean():.4f} ({by_label})"


@dataclass(frozen=True)
class ParentSummary:
    """What a warm start's summary says about its parent."""

    weights_sha256: str
    scores: dict[str, Comparison]  # on the held-out cases, as `compare` gives them
    undone_for: str | None = None  # the loss for which the starting weights were put back
    identical_masks: int = 0  # held-out masks that the parent predicts voxel for voxel

    def describe(self) -> list[str]:
        """Return lines for the console."""
        if not self.scores:
            return []
        title = "From the parent to this network, on the held-out cases:"
        return [title, *(f"  {name} {comparison}" for name, comparison in self.scores.items())]

    def list_warnings(self) -> list[str]:
        warnings = []
        if self.identical_masks:
            warnings.append(
                f"{self.identical_masks} held-out masks equal the parent's predictions. If nobody "
                "has corrected them, the scores are too high: remove them."
            )
        if self.undone_for:
            warnings.append(
                "The training was undone, since it lost to the parent on training cases, with "
                f"{self.undone_for}. The last checkpoint, the export and the scores are those of "
                "the starting weights. Train for longer, or with a lower --base-lr."
            )
        return warnings + self.describe_held_out_loss()

    def describe_held_out_loss(self) -> list[str]:
        """Return a warning if the trained weights are clearly worse on the held-out cases."""
        loss = None if self.undone_for else find_clear_loss(self.scores)
        return [f"The parent is clearly better on the held-out cases, with {loss}."] if loss else []

    def build_sections(self) -> dict[str, str]:
        """Return the report's section on the parent, or none without scores."""
        if not self.scores:
            return {}
        header = ("score", "parent", "this network", "difference", "95% interval")
        rows = [
            (
                name,
                f"{comparison.parent:.4f}",
                f"{comparison.trained:.4f}",
                f"{comparison.difference.mean:+.4f}",
                comparison.difference.format_interval(),
            )
            for name, comparison in self.scores.items()
        ]
        return {"Beside its parent": report.format_table(header, rows)}
