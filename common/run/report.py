"""report.html: one page that needs no network. The functions here return pieces of its HTML."""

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

# A section under this title opens the report, in the place of the plain tiles of the scores.
SCORE_TILES = "score tiles"

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1000px;
       margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0 } h2 { margin-top: 1.6em; border-bottom: 1px solid #d8dde4 }
.cards, .pictures, .gallery { display: flex; flex-wrap: wrap; gap: 12px }
.cards div { background: #f1f4f8; border-radius: 8px; padding: .6em 1.2em }
.cards b { display: block; font-size: 1.6em } .cards small { display: block }
table { border-collapse: collapse } .scroll { max-height: 30em; overflow: auto }
td, th { text-align: left; padding: .15em 1.6em .15em 0; vertical-align: top }
figure { margin: 0; width: 112px; font-size: 12px; overflow-wrap: anywhere }
.gallery figure { width: calc(var(--images) * 114px) } .gallery label { cursor: zoom-in }
.gallery input { position: absolute; opacity: 0 }
.views { display: flex; gap: 2px; height: 113px } :focus-visible + .views { outline: 2px solid }
.views img { flex: 1; min-width: 0; object-fit: contain; background: #f1f4f8;
             border: 1px solid #d8dde4 }
:checked + .views { position: fixed; inset: 0; z-index: 1; height: auto; gap: 1em;
                    padding: 1em 1em 6em; background: #e4e8ee; cursor: zoom-out }
:checked + .views img { background: none; border: none }
figure:has(:checked) figcaption { position: fixed; inset: auto 0 .6em; z-index: 2;
                                  font-size: 15px; text-align: center }
.wide { width: 100% } .wide img { max-width: 100% }
.chart { width: 490px; max-width: 100% } .chart h3 { margin: 1em 0 0; font-size: 15px }
.wrong { color: #b3261e }
.matrix { font-size: 13px } .matrix th { font-weight: normal; padding: .3em; text-align: right }
.matrix td { min-width: 2.4em; padding: .3em 0; text-align: center; border: 1px solid #eef1f5 }
.matrix th:has(span) { vertical-align: bottom; text-align: center; padding: .5em 0 }
.matrix span { writing-mode: sideways-lr; max-height: 12em } small { color: #667085 }
.warning { background: #fff4e0; border-left: 4px solid #c77700; padding: .6em 1em }
"""


def _format_row(cells: Sequence[object], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table that scrolls if it is long. The `header` may be empty."""
    lines = [_format_row(header, "th")] if header else []
    lines += [_format_row(row, "td") for row in rows]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def embed_image(content: io.BytesIO, kind: str, attributes: str) -> str:
    """Return an <img> tag that holds the file itself. `kind` is its MIME subtype, such as png."""
    encoded = base64.b64encode(content.getvalue()).decode()
    return f'<img {attributes} src="data:image/{kind};base64,{encoded}">'


def draw_chart(
    title: str,
    x_label: str,
    curves: Curves,
    y_scale: str = "linear",
    marker: str = ".",
    points: Mapping[str, tuple[float, float]] | None = None,
) -> str:
    """Return a line chart of the `curves`, with any labelled `points`, as an embedded SVG image."""
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5.2, 3.2), layout="constrained")
    axes = figure.subplots()
    for label, (x, y) in curves.items():
        axes.plot(x, y, marker=marker, label=label)
    for label, point in (points or {}).items():
        axes.plot(*point, "o", label=label)
    axes.set(title=title, xlabel=x_label, yscale=y_scale)
    if all(isinstance(x[0], int) for x, _ in curves.values()):  # such as epochs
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
    """Return the epochs, counted from 1, that have the score `key`, and its values in them.

    `history` has an entry for each epoch, such as {"epoch": 0, "val.loss": 0.7}.
    """
    entries = [entry for entry in history if key in entry]
    return [entry["epoch"] + 1 for entry in entries], [entry[key] for entry in entries]


def draw_history(history: Sequence[Mapping[str, float]], *scores: str) -> str:
    """Draw the training and validation curves of the loss and of each of the `scores`.

    One point is no curve, so a run of one epoch gets no chart.
    """
    charts = []
    for score in dict.fromkeys(("loss", *scores)):
        curves = {}
        for split in ("train", "val"):
            epochs, values = extract_curve(history, f"{split}.{score}")
            if len(epochs) > 1:
                curves[split] = (epochs, values)
        if curves:
            charts.append(draw_chart(score, "epoch", curves))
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
    """Write a page. `sections` maps headings to their HTML, and empty ones are left out."""
    body = "".join(f"<h2>{escape(name)}</h2>{html}" for name, html in sections.items() if html)
    write_text(path, format_page(title, opening + body))


def _format_verdict(summary: Summary, expected: Expected | None) -> str:
    """Return HTML that says whether the run has reached the score that its recipe expects.

    It also lists the departures: the ways in which the run's settings or data are not the recipe's.
    """
    if not (summary.verdict and expected):
        return "<p>No verdict: there is no stated figure to compare with.</p>"
    departures = "".join(f"<li>{escape(text)}</li>" for text in summary.departures)
    claim = escape(expected.describe())
    return f"<p>Verdict: <b>{summary.verdict}</b>. {claim}</p><ul>{departures}</ul>"


def format_tile(name: str, value: object, note: str = "") -> str:
    """Return one of the large numbers that open a report."""
    small_print = f"<small>{escape(note)}</small>" if note else ""
    return f"<div><b>{value}</b>{escape(name)}{small_print}</div>"


def _format_main_numbers(summary: Summary, score_tiles: str | None) -> str:
    """Return the row of large numbers that opens a report: the scores, the size and the speed.

    `score_tiles` is the app's own HTML for the scores. With None, each score gets a plain tile.
    """
    if score_tiles is None:
        scores = flatten_scores(summary.metrics)
        score_tiles = "".join(format_tile(name, f"{value:.4f}") for name, value in scores.items())
    run_tiles = (
        format_tile("examples", summary.examples)
        + format_tile("seconds", summary.seconds)
        + format_tile("samples/s", summary.throughput)
    )
    return f'<div class="cards">{score_tiles}{run_tiles}</div>'


def write(
    path: Path, summary: Summary, expected: Expected | None, sections: Mapping[str, str]
) -> None:
    """Write a run's report: its warnings, verdict and scores, then the `sections`."""
    data = "a generated sample" if summary.data == "sample" else str(summary.data)
    all_sections = dict(sections)
    score_tiles = all_sections.pop(SCORE_TILES, None)
    opening = (
        f"<p>Data: {escape(data)}</p>"
        + format_warnings(summary.warnings)
        + _format_verdict(summary, expected)
        + _format_main_numbers(summary, score_tiles)
    )
    facts = {"command": summary.command, "weights_sha256": summary.weights_sha256}
    facts |= summary.hardware | summary.versions
    all_sections["This run"] = format_table(header=(), rows=facts.items())
    write_page(path, f"{summary.app}: {summary.recipe}", opening, all_sections)
