"""report.html: one page that needs no network."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from common.data.image_folders import Split
from common.files import write_text
from common.metrics import ClassificationMetrics, flat
from common.run.verdict import Expected

Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]  # label: x values, y values

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1000px;
       margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0 } h2 { margin-top: 1.6em; border-bottom: 1px solid #d8dde4 }
.cards, .pictures { display: flex; flex-wrap: wrap; gap: 12px }
.cards div { background: #f1f4f8; border-radius: 8px; padding: .6em 1.2em }
.cards b { display: block; font-size: 1.6em }
table { border-collapse: collapse } .scroll { max-height: 30em; overflow: auto }
td, th { text-align: left; padding: .15em 1.6em .15em 0; vertical-align: top }
figure { margin: 0; width: 112px; font-size: 12px; overflow-wrap: anywhere }
.wide { width: 100% } .wide img { max-width: 100% }
.chart { width: 490px; max-width: 100% } .wrong { color: #b3261e }
.warning { background: #fff4e0; border-left: 4px solid #c77700; padding: .6em 1em }
"""


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(c))}</{tag}>" for c in cells) + "</tr>"

    body = (line(header, "th") if header else "") + "".join(line(row, "td") for row in rows)
    return f'<div class="scroll"><table>{body}</table></div>'


def embedded(content: io.BytesIO, kind: str, attributes: str) -> str:
    encoded = base64.b64encode(content.getvalue()).decode()
    return f'<img {attributes} src="data:image/{kind};base64,{encoded}">'


def chart(title: str, x_label: str, curves: Curves, y_scale: str = "linear") -> str:
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5.2, 3.2), layout="constrained")
    axes = figure.subplots()
    for label, (x, y) in curves.items():
        axes.plot(x, y, marker=".", label=label)
    axes.set(title=title, xlabel=x_label, yscale=y_scale)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format="svg")
    return embedded(content, "svg+xml", f'class="chart" alt="{escape(title)}"')


def history_charts(history: Sequence[Mapping[str, float]]) -> str:
    """A chart for each score, with its training and validation curves."""
    charts = []
    for score in ("loss", "top1", "mean_dice"):
        curves = {}
        for split in ("train", "val"):
            key = f"{split}.{score}"
            if epochs := [entry for entry in history if key in entry]:
                curves[split] = ([e["epoch"] + 1 for e in epochs], [e[key] for e in epochs])
        if curves:
            charts.append(chart(score, "epoch", curves))
    return "".join(charts)


def classification_sections(
    meter: ClassificationMetrics, val: Split, classes: Sequence[str]
) -> dict[str, str]:
    """Scores by class, the weakest first, and the examples with the highest and lowest loss."""
    rows = []
    for label in np.unique(val.labels):
        predicted = meter.predicted[val.labels == label]
        wrong = predicted[predicted != label]
        rival = classes[int(np.bincount(wrong).argmax())] if len(wrong) else ""
        rows.append((classes[label], len(predicted), f"{(predicted == label).mean():.3f}", rival))

    def pictures(items: Iterable[int]) -> str:
        figures = []
        for item in items:
            content = io.BytesIO()
            ImageOps.fit(val.image(item), (112, 112)).save(content, "JPEG")
            truth, guess = classes[val.labels[item]], classes[meter.predicted[item]]
            mistake = f'<br><span class="wrong">taken for {escape(guess)}</span>' * (guess != truth)
            name = escape(val.files[item])
            picture = embedded(content, "jpeg", f'alt="{name}" title="{name}"')
            figures.append(
                f"<figure>{picture}<figcaption>{escape(truth)}{mistake}</figcaption></figure>"
            )
        return f'<div class="pictures">{"".join(figures)}</div>'

    by_loss = np.argsort(meter.losses).tolist()
    header = ("class", "examples", "top1", "most often taken for")
    return {
        "Scores by class": table(header, sorted(rows, key=lambda row: row[2])),
        "Hardest examples": pictures(by_loss[::-1][:16]),
        "Easiest examples": pictures(by_loss[:8]),
    }


def _verdict(summary: Mapping[str, Any], expected: Expected | None) -> str:
    if not (summary["verdict"] and expected):
        return "<p>No verdict: there is no stated figure to compare with.</p>"
    figures = ", ".join(f"{name} {value:g}" for name, value in expected.metrics.items())
    claim = f"The recipe states {figures}, less at most {expected.tolerance:g}: {expected.source}"
    departures = "".join(f"<li>{escape(text)}</li>" for text in summary["departures"])
    return f"<p>Verdict: <b>{summary['verdict']}</b>. {escape(claim)}</p><ul>{departures}</ul>"


def write(
    path: Path, summary: Mapping[str, Any], expected: Expected | None, sections: Mapping[str, str]
) -> None:
    """`sections` maps headings to HTML from this module's functions; empty ones are left out."""
    title = escape(f"{summary['app']}: {summary['recipe']}")
    data = "a generated sample" if summary["data"] == "sample" else summary["data"]
    numbers = {name: f"{value:.4f}" for name, value in flat(summary["metrics"]).items()}
    numbers |= {"examples": summary["examples"], "seconds": summary["seconds"]}
    numbers["samples/s"] = summary["throughput"]
    cards = "".join(f"<div><b>{value}</b>{escape(name)}</div>" for name, value in numbers.items())
    facts = {key: summary[key] for key in ("command", "weights_sha256")}
    facts |= summary["hardware"] | summary["versions"]
    sections = {**sections, "This run": table((), facts.items())}
    body = "".join(f"<h2>{escape(name)}</h2>{html}" for name, html in sections.items() if html)
    warnings = "".join(f'<p class="warning">{escape(w)}</p>' for w in summary.get("warnings", ()))
    write_text(
        path,
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        f"<h1>{title}</h1><p>Data: {escape(data)}</p>{warnings}{_verdict(summary, expected)}"
        f'<div class="cards">{cards}</div>{body}</html>\n',
    )
