"""The compare command: runs side by side, read from their folders without a framework."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
_NOT_COMPARED = ("out", "expected")
_SPEED = "val.ips"

Row = list[str]


@dataclass(frozen=True)
class Options:
    out: Path | None = setting(None, f"folder for {FILE} (default: this one)", "compare")


class Run(NamedTuple):
    folder: Path
    settings: dict[str, Any]
    summary: Summary | None
    history: list[dict[str, float]]


def is_asked_for(argv: Sequence[str]) -> bool:
    return list(argv[:1]) == ["compare"]


def run(argv: Sequence[str]) -> None:
    program = summaries.find_program_name()
    usage, about = f"{program} compare RUN... [flags]", _ABOUT.format(program)
    flags, words = parse_flags(Options, argv[1:], usage, about, ["compare"])
    if len(words) < 2:
        raise UsageError("compare takes the folders of two or more runs.")
    page = (Options(**flags).out or Path()) / FILE
    require_replaceable(page, lambda content: f"<title>{_TITLE}</title>".encode() in content)
    runs = [_read(Path(word).expanduser()) for word in words]
    header = ["", *(f"run {number}" for number in range(1, len(runs) + 1))]
    names = [[name, str(one.folder)] for name, one in zip(header[1:], runs, strict=True)]
    scores, differences, warnings = _scores(runs), _differences(runs), _warnings(runs)
    sections = {
        "Scores": report.format_table(header, scores),
        "Curves": _charts(dict(zip(header[1:], runs, strict=True))),
        "Settings that differ": report.format_table(header, differences) if differences else "",
    }
    opening = report.format_table((), names) + report.format_warnings(warnings)
    report.write_page(page, _TITLE, opening, sections)
    rows = [header, *scores, *([[""] * len(header), *differences] if differences else [])]
    lines = [*_aligned(names), "", *_aligned(rows), "", *(f"Warning: {w}" for w in warnings)]
    show("\n".join([*lines, f"Report: {summaries.shorten_path(page)}"]))


def _read(folder: Path) -> Run:
    if not (settings := run_folder.read_settings_of_any_app(folder)):
        raise UsageError(
            f"{folder} is not a run: it has no {run_folder.CONFIG} of a training or an evaluation. "
            "Give the folder that was the run's --out."
        )
    manifest = checkpoints.find_manifest(folder)
    history = manifest.history if manifest else []
    return Run(folder, settings, run_folder.read_summary(folder), history)


def _scores(runs: Sequence[Run]) -> list[Row]:
    columns = []
    for summary in (one.summary for one in runs):
        column: dict[str, Any] = {"status": "unfinished"}
        if summary:
            column = {"app": summary.app, "recipe": summary.recipe, "data": summary.data}
            column["status"] = summary.status
        if summary and summary.is_complete:
            column |= {
                name: f"{value:.4f}" for name, value in flatten_scores(summary.metrics).items()
            }
            column |= {key: summary.stored[key] for key in ("examples", "seconds", "verdict")}
        columns.append(column)
    keys = dict.fromkeys(key for column in columns for key in column if column[key] is not None)
    return [[key, *(_text(column.get(key)) for column in columns)] for key in keys]


def _differences(runs: Sequence[Run]) -> list[Row]:
    """Only settings that two of the runs have can differ: each app has its own."""
    rows = []
    for name in dict.fromkeys(name for one in runs for name in one.settings):
        values = [one.settings[name] for one in runs if name in one.settings]
        if name not in _NOT_COMPARED and any(value != values[0] for value in values):
            rows.append([name, *(_text(one.settings.get(name)) for one in runs)])
    return rows


def _warnings(runs: Sequence[Run]) -> list[str]:
    found = [
        f"run {number}: {text}"
        for number, one in enumerate(runs, start=1)
        for text in (one.summary.warnings if one.summary else ())
    ]
    for key in ("val_sha256", "examples"):  # an evaluation's summary has only the second
        if len({getattr(one.summary, key) for one in runs if getattr(one.summary, key, None)}) > 1:
            return ["the runs were not scored on the same files and labels.", *found]
    return found


def _charts(runs: Mapping[str, Run]) -> str:
    """Draw each validation score that the histories have, and the training loss."""
    charts = []
    keys = dict.fromkeys(key for one in runs.values() for entry in one.history for key in entry)
    scores = [key for key in keys if key.startswith("val.") and key != _SPEED]
    for key in (*scores, "train.loss"):
        curves = {name: report.extract_curve(one.history, key) for name, one in runs.items()}
        if drawn := {name: curve for name, curve in curves.items() if curve[0]}:
            charts.append(report.draw_chart(key, "epoch", drawn))
    return "".join(charts)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value)) or "-"
    return "-" if value is None else str(value)


def _aligned(rows: Sequence[Row]) -> list[str]:
    cells = [[escape_control_characters(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
