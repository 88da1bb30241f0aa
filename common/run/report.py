"""report.html: one page that needs no network."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from common.files import write_text
from common.metrics import flatten_scores
from common.run.summary_record import Summary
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
.matrix { font-size: 13px } .matrix th { font-weight: normal; padding: .3em; text-align: right }
.matrix td { min-width: 2.4em; padding: .3em 0; text-align: center; border: 1px solid #eef1f5 }
.matrix th:has(span) { vertical-align: bottom; text-align: center; padding: .5em 0 }
.matrix span { writing-mode: sideways-lr; max-height: 12em } small { color: #667085 }
.warning { background: #fff4e0; border-left: 4px solid #c77700; padding: .6em 1em }
"""


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(c))}</{tag}>" for c in cells) + "</tr>"

    body = (line(header, "th") if header else "") + "".join(line(row, "td") for row in rows)
    return f'<div class="scroll"><table>{body}</table></div>'


def embed_image(content: io.BytesIO, kind: str, attributes: str) -> str:
    encoded = base64.b64encode(content.getvalue()).decode()
    return f'<img {attributes} src="data:image/{kind};base64,{encoded}">'


def draw_chart(
    title: str, x_label: str, curves: Curves, y_scale: str = "linear", marker: str = "."
) -> str:
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5.2, 3.2), layout="constrained")
    axes = figure.subplots()
    for label, (x, y) in curves.items():
        axes.plot(x, y, marker=marker, label=label)
    axes.set(title=title, xlabel=x_label, yscale=y_scale)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format="svg")
    return embed_image(content, "svg+xml", f'class="chart" alt="{escape(title)}"')


def extract_curve(
    history: Sequence[Mapping[str, float]], key: str
) -> tuple[list[float], list[float]]:
    epochs = [entry for entry in history if key in entry]
    return [entry["epoch"] + 1 for entry in epochs], [entry[key] for entry in epochs]


def draw_history(history: Sequence[Mapping[str, float]], *scores: str) -> str:
    """Draw the training and validation curves of the loss and of each of the `scores`."""
    charts = []
    for score in dict.fromkeys(("loss", *scores)):
        curves = {split: extract_curve(history, f"{split}.{score}") for split in ("train", "val")}
        if drawn := {split: points for split, points in curves.items() if points[0]}:
            charts.append(draw_chart(score, "epoch", drawn))
    return "".join(charts)


def format_warnings(warnings: Iterable[str]) -> str:
    return "".join(f'<p class="warning">{escape(text)}</p>' for text in warnings)


def format_page(title: str, body: str) -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        f"<h1>{escape(title)}</h1>{body}</html>\n"
    )


def write_page(path: Path, title: str, opening: str, sections: Mapping[str, str]) -> None:
    """`sections` maps headings to HTML from this module's functions; empty ones are left out."""
    body = "".join(f"<h2>{escape(name)}</h2>{html}" for name, html in sections.items() if html)
    write_text(path, format_page(title, opening + body))


def _verdict(summary: Summary, expected: Expected | None) -> str:
    if not (summary.verdict and expected):
        return "<p>No verdict: there is no stated figure to compare with.</p>"
    departures = "".join(f"<li>{escape(text)}</li>" for text in summary.departures)
    claim = escape(expected.describe())
    return f"<p>Verdict: <b>{summary.verdict}</b>. {claim}</p><ul>{departures}</ul>"


def write(
    path: Path, summary: Summary, expected: Expected | None, sections: Mapping[str, str]
) -> None:
    """Write a run's report: its warnings, verdict and scores, then the `sections`."""
    data = "a generated sample" if summary.data == "sample" else str(summary.data)
    numbers: dict[str, object] = {
        name: f"{value:.4f}" for name, value in flatten_scores(summary.metrics).items()
    }
    numbers |= {"examples": summary.examples, "seconds": summary.seconds}
    numbers["samples/s"] = summary.throughput
    cards = "".join(f"<div><b>{value}</b>{escape(name)}</div>" for name, value in numbers.items())
    facts = {"command": summary.command, "weights_sha256": summary.weights_sha256}
    facts |= summary.hardware | summary.versions
    sections = {**sections, "This run": format_table((), facts.items())}
    opening = (
        f"<p>Data: {escape(data)}</p>{format_warnings(summary.warnings)}"
        f'{_verdict(summary, expected)}<div class="cards">{cards}</div>'
    )
    write_page(path, f"{summary.app}: {summary.recipe}", opening, sections)
