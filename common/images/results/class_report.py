"""The sections of a classifier's report that show where its data can be improved."""

import io
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
from PIL import ImageOps

from common.images.results.scoring import ClassificationMetrics, wilson_interval
from common.images.splits import Split
from common.run.report import embed_image, format_table

_MATRIX_CLASSES = 20  # at most
_PICTURES = 16

Pairs = Counter[tuple[int, int]]  # examples by label and prediction


def build_sections(
    meter: ClassificationMetrics, val: Split, classes: Sequence[str]
) -> dict[str, str]:
    pairs = Counter(zip(val.labels.tolist(), meter.predicted.tolist(), strict=True))
    suspects = likeliest_wrong_labels(meter)[:_PICTURES]
    is_wrong = meter.predicted != val.labels
    ranked = [
        item for item in np.lexsort((meter.losses, is_wrong)).tolist() if item not in suspects
    ]
    shown = {
        "Likeliest wrong labels": suspects,
        "Hardest examples": ranked[::-1][:_PICTURES],
        "Easiest examples": [item for item in ranked[: _PICTURES // 2] if not is_wrong[item]],
    }
    return {
        "Scores by class": _scores_by_class(pairs, classes),
        "Confusion matrix": _confusion_matrix(pairs, classes),
        **{title: _pictures(meter, val, classes, items) for title, items in shown.items() if items},
    }


def likeliest_wrong_labels(meter: ClassificationMetrics) -> list[int]:
    """Return the mistakes that the network is as sure of as of that class's own examples.

    This is the rule of confident learning (Northcutt et al., 2021). The widest margin comes first.
    """
    own, size = np.exp(-meter.losses), max(meter.labels.max(), meter.predicted.max()) + 1
    counts = np.bincount(meter.labels, minlength=size)
    usual = np.bincount(meter.labels, own, minlength=size) / np.maximum(counts, 1)
    is_sure = meter.confidences >= np.maximum(usual, 0.5)[meter.predicted]
    items = np.flatnonzero(is_sure & (meter.predicted != meter.labels))
    return list(items[np.argsort((own - meter.confidences)[items], kind="stable")].tolist())


def _scores_by_class(pairs: Pairs, classes: Sequence[str]) -> str:
    examples, answers, rivals = Counter[int](), Counter[int](), dict[int, str]()
    for (label, guess), count in pairs.most_common():
        examples[label] += count
        answers[guess] += count
        if guess != label:
            rivals.setdefault(label, classes[guess])
    recalls = {label: pairs[label, label] / examples[label] for label in sorted(examples)}
    rows = [
        (
            classes[label],
            examples[label],
            f"{recalls[label]:.3f}" if label in recalls else "no examples",
            f"{pairs[label, label] / answers[label]:.3f}" if answers[label] else "never predicted",
            rivals.get(label, ""),
        )
        for label in sorted(examples | answers, key=lambda label: (recalls.get(label, 2), label))
    ]
    top1 = sum(pairs[label, label] for label in examples) / examples.total()
    low, high = wilson_interval(top1, examples.total())
    return (
        f"<p>Top-1 is {top1:.3f}, with a 95% interval of {low:.3f} to {high:.3f}. Balanced "
        f"accuracy, the mean of the classes' recall, is {np.mean([*recalls.values()]):.3f}.</p>"
        + format_table(("class", "examples", "recall", "precision", "most often taken for"), rows)
    )


def _confusion_matrix(pairs: Pairs, classes: Sequence[str]) -> str:
    """Of many classes, it shows those of the most frequent mistakes, each pair side by side."""
    shown, note = sorted({label for pair in pairs for label in pair}), ""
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
        counts = [pairs[label, guess] for guess in shown]
        if is_cut:
            counts.append(examples[label] - sum(counts))
        cells = (
            _cell(count, examples[label], is_right=column == shown.index(label))
            for column, count in enumerate(counts)
        )
        lines.append(f"<tr><th>{name}</th>{''.join(cells)}</tr>")
    return (
        f"<p>Rows are labels and columns are predictions.{note}</p>"
        f'<table class="matrix">{"".join(lines)}</table>'
    )


def _cell(count: int, total: int, is_right: bool) -> str:
    if not count:
        return "<td></td>"
    colour, shade = "31 119 180" if is_right else "214 39 40", 0.6 * math.sqrt(count / total)
    return f'<td style="background: rgb({colour} / {shade:.2f})">{count}</td>'


def _pictures(
    meter: ClassificationMetrics, val: Split, classes: Sequence[str], items: Iterable[int]
) -> str:
    figures = []
    for item in items:
        content, name = io.BytesIO(), escape(val.files[item])
        ImageOps.fit(val.image(item), (112, 112)).save(content, "JPEG")
        label, guess, confidence = val.labels[item], meter.predicted[item], meter.confidences[item]
        lines = [f"{escape(classes[label])} {math.exp(-meter.losses[item]):.0%}"]
        if guess != label:
            share = "" if math.isnan(confidence) else f" {confidence:.0%}"
            lines.append(f'<span class="wrong">taken for {escape(classes[guess])}{share}</span>')
        caption = "<br>".join([*lines, f"<small>{name}</small>"])
        picture = embed_image(content, "jpeg", f'alt="{name}"')
        figures.append(f"<figure>{picture}<figcaption>{caption}</figcaption></figure>")
    return f'<div class="pictures">{"".join(figures)}</div>'
