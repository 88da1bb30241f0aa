"""The compare command: runs side by side, read from their folders without a framework."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from common import checkpoints
from common.cli.flags import parse_flags
from common.errors import UsageError, escape_control_characters, show
from common.files import require_replaceable
from common.metrics import flatten_scores
from common.run import report, run_folder, summaries
from common.run.summary_record import Summary
from common.settings import setting

FILE = "comparison.html"
_ABOUT = """Put runs side by side: their scores, the settings that differ, and their curves.

example:
  {} compare runs/first runs/second"""
_TITLE = "Runs side by side"
_SETTINGS_NOT_COMPARED = ("out", "expected")
_SPEED = "val.ips"  # it is in the history, but is no score

Row = list[str]


@dataclass(frozen=True)
class Options:
    out: Path | None = setting(None, f"folder for {FILE} (default: this one)", "compare")


class Run(NamedTuple):
    folder: Path
    settings: dict[str, Any]
    summary: Summary | None
    history: list[dict[str, float]]


class Pairing(NamedTuple):
    """An app's own comparison of two runs, made from their scores of single examples."""

    title: str
    rows: list[Row]  # the header first; none if the runs cannot be paired
    note: str


def is_asked_for(argv: Sequence[str]) -> bool:
    return list(argv[:1]) == ["compare"]


def run(
    argv: Sequence[str], pair_runs: Callable[[Mapping[str, Run]], list[Pairing]] | None = None
) -> None:
    """Compare the runs that the command line names, on the console and in a page.

    An app that stores scores of single examples gives `pair_runs`, which takes the runs by name.
    """
    program = summaries.find_program_name()
    usage = f"{program} compare RUN... [flags]"
    flags, folders = parse_flags(Options, argv[1:], usage, _ABOUT.format(program), ["compare"])
    if len(folders) < 2:
        raise UsageError("compare takes the folders of two or more runs.")
    page = (Options(**flags).out or Path()) / FILE
    # Only an earlier comparison, which is known by its title, may be replaced.
    require_replaceable(page, lambda content: f"<title>{_TITLE}</title>".encode() in content)
    runs = {}
    for number, folder in enumerate(folders, start=1):
        runs[f"run {number}"] = _read_run(Path(folder).expanduser())

    header = ["", *runs]
    legend = [[name, str(compared.folder)] for name, compared in runs.items()]
    scores = _tabulate_scores(list(runs.values()))
    differences = _tabulate_differences(list(runs.values()))
    warnings = _collect_warnings(runs)
    pairings = pair_runs(runs) if pair_runs else []

    sections = {"Scores": report.format_table(header, scores)}
    sections |= {pairing.title: _format_pairing(pairing) for pairing in pairings}
    sections["Curves"] = _draw_charts(runs)
    rows = [header, *scores]
    if differences:
        sections["Settings that differ"] = report.format_table(header, differences)
        empty_row = [""] * len(header)
        rows += [empty_row, *differences]
    opening = report.format_table(header=(), rows=legend) + report.format_warnings(warnings)
    report.write_page(page, _TITLE, opening, sections)

    lines = [*_align_columns(legend), "", *_align_columns(rows), ""]
    for pairing in pairings:
        note = escape_control_characters(pairing.note)
        lines += [pairing.title, *_align_columns(pairing.rows), note, ""]
    lines += [f"Warning: {warning}" for warning in warnings]
    lines.append(f"Report: {summaries.shorten_path(page)}")
    show("\n".join(lines))


def _read_run(folder: Path) -> Run:
    """Read a run's settings, summary and history. Refuse a folder that is no run."""
    settings = run_folder.read_settings_of_any_app(folder)
    if not settings:
        raise UsageError(
            f"{folder} is not a run: it has no {run_folder.CONFIG} of a training or an evaluation. "
            "Give the folder that was the run's --out."
        )
    manifest = checkpoints.find_manifest(folder)
    history = manifest.history if manifest else []
    return Run(folder, settings, run_folder.read_summary(folder), history)


def _make_score_column(summary: Summary | None) -> dict[str, Any]:
    """Return a run's cells in the table of scores, by the title of their row."""
    if summary is None:
        return {"status": "unfinished"}
    column: dict[str, Any] = {
        "app": summary.app,
        "recipe": summary.recipe,
        "data": summary.data,
        "status": summary.status,
    }
    if summary.is_complete:
        for name, value in flatten_scores(summary.metrics).items():
            column[name] = f"{value:.4f}"
        column["examples"] = summary.examples
        column["seconds"] = summary.seconds
        column["verdict"] = summary.verdict
    return column


def _tabulate_scores(runs: Sequence[Run]) -> list[Row]:
    """Return a row for each result that any of the runs has."""
    columns = [_make_score_column(compared.summary) for compared in runs]
    titles = []
    for column in columns:
        titles += [title for title, value in column.items() if value is not None]
    rows = []
    for title in dict.fromkeys(titles):
        rows.append([title, *(_format_cell(column.get(title)) for column in columns)])
    return rows


def _tabulate_differences(runs: Sequence[Run]) -> list[Row]:
    """Return a row for each setting that differs between the runs that have it.

    Each app has its own settings, so one that a run lacks is no difference.
    """
    all_settings = [compared.settings for compared in runs]
    rows = []
    for name in dict.fromkeys(itertools.chain.from_iterable(all_settings)):
        values = [settings[name] for settings in all_settings if name in settings]
        if name not in _SETTINGS_NOT_COMPARED and any(value != values[0] for value in values):
            rows.append([name, *(_format_cell(settings.get(name)) for settings in all_settings)])
    return rows


def _collect_warnings(runs: Mapping[str, Run]) -> list[str]:
    """Return the warnings of all runs, headed by one more if their validation data differs."""
    warnings = []
    val_digests = set()
    val_sizes = set()  # an evaluation's summary has no digest
    for name, compared in runs.items():
        if compared.summary is None:
            continue
        warnings += [f"{name}: {text}" for text in compared.summary.warnings]
        if compared.summary.val_sha256:
            val_digests.add(compared.summary.val_sha256)
        if compared.summary.examples:
            val_sizes.add(compared.summary.examples)
    if len(val_digests) > 1 or len(val_sizes) > 1:
        warnings.insert(0, "the runs were not scored on the same files and labels.")
    return warnings


def _draw_charts(runs: Mapping[str, Run]) -> str:
    """Return the HTML of a chart for each validation score and for the training loss.

    A run's history has an entry for each epoch, with keys such as "val.top1" and "train.loss".
    """
    scores = []
    for compared in runs.values():
        for entry in compared.history:
            scores += [key for key in entry if key.startswith("val.") and key != _SPEED]
    charts = []
    for score in dict.fromkeys([*scores, "train.loss"]):
        curves = {}
        for name, compared in runs.items():
            epochs, values = report.extract_curve(compared.history, score)
            if epochs:
                curves[name] = (epochs, values)
        if curves:
            charts.append(report.draw_chart(score, "epoch", curves))
    return "".join(charts)


def _format_pairing(pairing: Pairing) -> str:
    note = f"<p>{escape(pairing.note)}</p>"
    if not pairing.rows:
        return note
    header, *rows = pairing.rows
    return report.format_table(header, rows) + note


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, list):
        return ",".join(map(_format_cell, value)) or "-"
    return str(value)


def _align_columns(rows: Sequence[Row]) -> list[str]:
    """Return a line of text for each row. Line breaks in a cell become spaces."""
    cells = [[escape_control_characters(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
