"""The sections of a report that say how a calibrated network can be used, each under its title."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.images.results.scoring import wilson_interval
from common.run import report
from pytorch_fixres_npu.engine.target_recall import Mask, Outcome

_CONFIDENCES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)  # the rows of the table of accepted images
_MOST_CURVE_POINTS = 500


def render_plan(plan: Sequence[str]) -> dict[str, str]:
    """Return the plan's decisions with their reasons, as a list."""
    if not plan:
        return {}
    items = "".join(f"<li>{escape(sentence)}</li>" for sentence in plan)
    return {"The plan": f"<ul>{items}</ul>"}


def render_acceptance(confidences: NDArray[Any], is_right: Mask) -> dict[str, str]:
    """Return how many images reach each confidence, and how many of those are mistakes."""
    rows = []
    for lowest in _CONFIDENCES:
        is_accepted = confidences >= lowest
        accepted = int(is_accepted.sum())
        mistakes = int((is_accepted & ~is_right).sum())
        error_rate = ""
        if accepted:
            low, high = wilson_interval(mistakes / accepted, accepted)
            error_rate = f"{mistakes / accepted:.1%} ({low:.1%} to {high:.1%})"
        share = f"{accepted} ({is_accepted.mean():.0%})"
        rows.append((f"{lowest:.0%}", share, len(confidences) - accepted, mistakes, error_rate))
    header = (
        "confidence",
        "accepted",
        "left to check",
        "accepted mistakes",
        "error (95% interval)",
    )
    text = (
        "<p>Suppose that the likeliest class is accepted unseen where its probability reaches a "
        "confidence, and that a person checks the other images.</p>"
    )
    return {"Accepting images unseen": text + report.format_table(header, rows)}


def trace_curve(probabilities: NDArray[Any], is_positive: Mask) -> tuple[list[float], list[float]]:
    """Return the rate of false alarms and the recall at each threshold, from the highest down."""
    order = np.argsort(-probabilities, kind="stable")
    # Images of equal probability are flagged together, so a point lies at the end of each such
    # run. Of many points, an evenly spread few are drawn.
    ends = np.flatnonzero(np.diff(probabilities[order], append=-1))
    ends = ends[np.linspace(0, len(ends) - 1, min(len(ends), _MOST_CURVE_POINTS)).astype(int)]
    false_alarm_rates = np.cumsum(~is_positive[order])[ends] / (~is_positive).sum()
    recalls = np.cumsum(is_positive[order])[ends] / is_positive.sum()
    return [0.0, *false_alarm_rates.tolist()], [0.0, *recalls.tolist()]


def draw_recall_curve(
    name: str, outcome: Outcome, probabilities: NDArray[Any], is_positive: Mask
) -> str:
    """Draw a class's recall against its false alarms, and mark what its threshold reaches."""
    recall = outcome.recall.rate
    false_alarm_rate = outcome.false_alarms.rate
    if recall is None or false_alarm_rate is None:
        return ""
    curves = {"any threshold": trace_curve(probabilities, is_positive)}
    points = {f"threshold {outcome.threshold:.3g}": (false_alarm_rate, recall)}
    # The name is the user's text, which the chart's font may lack, so it stays outside the image.
    chart = report.draw_chart("recall", "rate of false alarms", curves, marker="", points=points)
    return f'<figure class="chart"><h3>{escape(name)}</h3>{chart}</figure>'


def render_target_recall(outcomes: Mapping[str, Outcome], charts: Sequence[str]) -> dict[str, str]:
    """Return the table of what each class's threshold reaches, above the `charts`."""
    if not outcomes:
        return {}
    rows = [
        (
            name,
            f"{outcome.target:g}",
            f"{outcome.threshold:.3g}",
            outcome.recall.describe(),
            outcome.false_alarms.describe(),
            "yes" if outcome.is_confirmed else "no",
        )
        for name, outcome in outcomes.items()
    ]
    header = ("class", "target", "threshold", "recall", "false alarms", "target confirmed")
    text = (
        "<p>The thresholds were chosen on training images that the model was not fitted to. The "
        "rates are those of the scored images, with their 95% intervals. A target is confirmed "
        "if the whole interval reaches it.</p>"
    )
    table = report.format_table(header, rows)
    return {"Target recall": f'{text}{table}<div class="pictures">{"".join(charts)}</div>'}
