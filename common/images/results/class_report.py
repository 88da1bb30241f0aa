"""The sections of a classifier's report that show where its data can be improved.

A *meter* holds the results on the validation split, as arrays by image: the `labels`, the
`predicted` classes, their probabilities (`confidences`), and the `losses`. A loss is minus the
logarithm of the probability of the image's label.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from common.images.results import gallery, wrong_labels
from common.images.results.scoring import ClassificationMetrics, mean_interval, wilson_interval
from common.images.splits import Split
from common.run.report import SCORE_TILES, format_table, format_tile

_MATRIX_CLASSES = 20  # at most
_IMAGES_SHOWN = 16  # in a section
_TOP5_CLASSES = 5  # with no more classes than these, top-5 is always 1
_BLUE = "31 119 180"
_RED = "214 39 40"
_STRONGEST_OPACITY = 0.6  # of a cell's colour, so that its number stays legible

Pairs = Counter[tuple[int, int]]  # examples by label and prediction


def build_sections(
    meter: ClassificationMetrics,
    val: Split,
    classes: Sequence[str],
    draw_overlay: gallery.DrawOverlay | None = None,
) -> dict[str, str]:
    """Return the HTML of each section, by its title. `draw_overlay` adds heat maps."""
    pairs = Counter(zip(val.labels.tolist(), meter.predicted.tolist(), strict=True))
    scores = meter.scores()
    if len(classes) <= _TOP5_CLASSES:
        del scores["top5"]
    interval = _compute_interval(meter, score_name=next(iter(scores)))
    sections = {
        SCORE_TILES: format_score_tiles(scores, interval),
        "Scores by class": _format_class_scores(pairs, classes),
        "Confusion matrix": _format_confusion_matrix(pairs, classes),
    }
    # The loss is -log of the label's probability.
    label_probabilities = np.exp(-meter.losses)
    # The images whose labels the network doubts, by position, with the most doubted first.
    margins = wrong_labels.find_suspects(label_probabilities, meter.confidences)
    suspects = list(margins)[:_IMAGES_SHOWN]
    is_wrong = meter.predicted != val.labels
    order = np.lexsort((meter.losses, is_wrong)).tolist()  # right before wrong, then by loss
    easiest_first = [item for item in order if item not in suspects]
    easiest = easiest_first[: _IMAGES_SHOWN // 2]
    galleries = {
        "Likeliest wrong labels": suspects,
        "Hardest examples": easiest_first[::-1][:_IMAGES_SHOWN],
        "Easiest examples": [item for item in easiest if not is_wrong[item]],
    }
    for title, items in galleries.items():
        if items:
            figures = [_describe_image(meter, classes, item) for item in items]
            sections[title] = gallery.format_gallery(val, figures, draw_overlay)
    return sections


def _compute_interval(meter: ClassificationMetrics, score_name: str) -> tuple[float, float]:
    """Return the 95% interval of "balanced_accuracy" or of "top1"."""
    is_right = meter.predicted == meter.labels
    if score_name == "top1":
        return wilson_interval(float(is_right.mean()), len(is_right))
    _, class_of_image, counts = np.unique(meter.labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(class_of_image, weights=is_right) / counts
    return mean_interval(recalls.tolist(), counts.tolist())


def format_score_tiles(scores: Mapping[str, float], interval: tuple[float, float]) -> str:
    """Return a tile for each score. The first score leads, and has the 95% `interval`."""
    lead, *others = scores
    low, high = interval
    tiles = [format_tile(lead, f"{scores[lead]:.4f}", f"95% interval: {low:.3f} to {high:.3f}")]
    tiles += [format_tile(name, f"{scores[name]:.4f}") for name in others]
    return "".join(tiles)


def _format_class_scores(pairs: Pairs, classes: Sequence[str]) -> str:
    """Return the overall scores, and a table of each class's with the worst recall first."""
    examples: Counter[int] = Counter()
    predictions: Counter[int] = Counter()
    most_confused_with: dict[int, str] = {}
    for (label, predicted), count in pairs.most_common():
        examples[label] += count
        predictions[predicted] += count
        if predicted != label:
            most_confused_with.setdefault(label, classes[predicted])
    recalls = {label: pairs[label, label] / examples[label] for label in sorted(examples)}
    labels = examples | predictions
    rows = []
    for label in sorted(labels, key=lambda label: (recalls.get(label, math.inf), label)):
        recall = f"{recalls[label]:.3f}" if label in recalls else "no examples"
        precision = "never predicted"
        if predictions[label]:
            precision = f"{pairs[label, label] / predictions[label]:.3f}"
        confused_with = most_confused_with.get(label, "")
        rows.append((classes[label], examples[label], recall, precision, confused_with))
    top1 = sum(pairs[label, label] for label in examples) / examples.total()
    low, high = wilson_interval(top1, examples.total())
    return (
        f"<p>Top-1 is {top1:.3f}, with a 95% interval of {low:.3f} to {high:.3f}. Balanced "
        f"accuracy, the mean of the classes' recall, is {np.mean([*recalls.values()]):.3f}.</p>"
        + format_table(("class", "examples", "recall", "precision", "most often taken for"), rows)
    )


def _format_confusion_matrix(pairs: Pairs, classes: Sequence[str]) -> str:
    """Return the matrix as a table. Of many classes, it has those of the most frequent mistakes."""
    shown = sorted({label for pair in pairs for label in pair})
    note = ""
    is_cut = len(shown) > _MATRIX_CLASSES
    if is_cut:
        mistakes = (pair for pair, _ in pairs.most_common() if pair[0] != pair[1])
        shown = list(dict.fromkeys(label for pair in mistakes for label in pair))[:_MATRIX_CLASSES]
        note = f" These are the {len(shown)} classes of the most frequent mistakes."
    if not shown:
        return ""
    examples = Counter(label for label, _ in pairs.elements())
    names = [escape(classes[label]) for label in shown]
    heads = (
        f"<th><span>{name}</span></th>" for name in ([*names, "(others)"] if is_cut else names)
    )
    lines = [f"<tr><td></td>{''.join(heads)}</tr>"]
    for label, name in zip(shown, names, strict=True):
        counts = [pairs[label, predicted] for predicted in shown]
        if is_cut:
            counts.append(examples[label] - sum(counts))
        cells = (
            _format_cell(count, examples[label], is_right=column == shown.index(label))
            for column, count in enumerate(counts)
        )
        lines.append(f"<tr><th>{name}</th>{''.join(cells)}</tr>")
    return (
        f"<p>Rows are labels and columns are predictions.{note}</p>"
        f'<table class="matrix">{"".join(lines)}</table>'
    )


def _format_cell(count: int, total: int, *, is_right: bool) -> str:
    """Return a cell of the confusion matrix, shaded by its share of its row's `total`."""
    if not count:
        return "<td></td>"
    colour = _BLUE if is_right else _RED
    opacity = _STRONGEST_OPACITY * math.sqrt(count / total)
    return f'<td style="background: rgb({colour} / {opacity:.2f})">{count}</td>'


def _describe_image(
    meter: ClassificationMetrics, classes: Sequence[str], item: int
) -> gallery.Figure:
    """Return an image's figure, with its label's probability and any other class that won."""
    label = meter.labels[item]
    predicted = meter.predicted[item]
    confidence = meter.confidences[item]
    objection = ""
    if predicted != label:
        share = "" if math.isnan(confidence) else f" {confidence:.0%}"
        objection = f"taken for {classes[predicted]}{share}"
    # The loss is -log of the label's probability.
    return gallery.Figure(item, f"{classes[label]} {math.exp(-meter.losses[item]):.0%}", objection)
