"""make results: writes the docs' tables from recipes/ and results/, and the plot."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.cli import recipes
from common.files import write_text
from common.metrics import flatten_scores, is_lower_better
from common.run import verdict
from common.run.summary_record import Summary
from tools.benchmark import page as benchmark
from tools.benchmark.commands import FIXRES
from tools.benchmark.comparisons import FLOWERS, SCANS
from tools.device_report import page as device_reports

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "results.md"
HARDWARE_PAGE = ROOT / "docs" / "hardware.md"
HEADER = ("App", "Command", "Data", "Score", "Ours", "Expected", "Source", "Verdict", "Minutes")
# Patterns of the scores to show where a recipe states no figure. A run's first score picks one.
_SHOWN_BY_FIRST_SCORE = {"balanced_accuracy": "balanced_accuracy|top1", "mean_ap": "mean_ap"}
_SHOWN_OTHERWISE = r"dice\.|top1"
_GENERATED_PART = re.compile(
    r"(?P<start><!-- make results: (?P<name>[\w ]+) -->).*?(?P<end><!-- end -->)", re.DOTALL
)
# For the name of a run's data folder, the --dataset that downloads it.
_DOWNLOADS = dict([FLOWERS, SCANS], imagenette="imagenette-subset", cifar10="cifar10-subset")
# For the name of a run's data folder, what the page calls that set, where the two differ.
_SET_NAMES = {
    "Task04_Hippocampus": "hippocampus",
    "Dataset027_ACDC": "acdc",
    "head_neck_ct": "head-neck",
}
# The app, recipe and data of the runs that `make benchmark` repeats. Only its table shows them, so
# that a recipe has one score and one time.
_BENCHMARKED = {
    (FIXRES, "own-data", "flowers"),
    (FIXRES, "own-data", "eurosat"),
    (FIXRES, "own-data", "pcb"),
    (FIXRES, "imagenette-fast", "imagenette"),
}


class Recipe(NamedTuple):
    app: str
    name: str
    expected: verdict.Expected | None
    summaries: list[Summary]  # of its runs in results/

    @property
    def kind(self) -> str:
        """Where the figure that the recipe states comes from; "baseline" if it states none."""
        return self.expected.kind if self.expected else "baseline"


def _read_expected(block: Mapping[str, Any]) -> verdict.Expected:
    """Return a recipe's figures and their source. The tables need nothing else of the block."""
    return verdict.Expected(
        metrics={name: float(value) for name, value in flatten_scores(block["metrics"]).items()},
        tolerance=float(block["tolerance"]),
        source=block["source"],
        examples={},
        settings={},
        kind=block["kind"],
        link=block.get("link", ""),
    )


def read_recipes() -> Iterator[Recipe]:
    """Yield each recipe of each app, with its recorded runs."""
    for launcher in sorted(ROOT.glob("*/run.sh")):
        app = launcher.parent
        result_files = sorted(app.glob("results/*.json"))
        summaries = [Summary.read(json.loads(path.read_bytes()), path) for path in result_files]
        recipe_files = {path.stem: path for path in app.glob("recipes/*.yaml")}
        unknown = {str(summary.recipe) for summary in summaries} - recipe_files.keys()
        if unknown:
            raise SystemExit(f"{app.name}: there is no recipe for {', '.join(unknown)}.")
        for name in sorted(recipe_files):
            block = recipes.read_yaml(recipe_files[name]).get("expected")
            expected = _read_expected(block) if block else None
            runs = [summary for summary in summaries if summary.recipe == name]
            yield Recipe(app.name, name, expected, runs)


def _format_command(summary: Summary) -> str:
    """Return the run's command, with a download or DIR in the place of its data's folder."""
    download = _DOWNLOADS.get(str(summary.data))
    data_flag = f"--dataset {download}" if download else "--data DIR"
    command = summary.command.removeprefix("bash run.sh ")
    command = re.sub(r"--data \S+", data_flag, command)
    return re.sub(r" --out \S+", "", command)


def _choose_score_names(recipe: Recipe, scores: Mapping[str, float]) -> list[str]:
    """Return the scores to show: those with a figure in the recipe, or else the main ones."""
    if recipe.expected:
        return list(recipe.expected.metrics)
    first_score = next(iter(scores))
    pattern = _SHOWN_BY_FIRST_SCORE.get(first_score, _SHOWN_OTHERWISE)
    return [name for name in scores if re.match(pattern, name)]


def _format_comparison(expected: verdict.Expected | None, summary: Summary) -> list[str]:
    """Return the cells Expected, Source and Verdict."""
    if expected is None:
        return ["", "", ""]
    figures = ", ".join(f"{value:g}" for value in expected.metrics.values())
    # The direction in which a score may miss its figure by the tolerance.
    sign = "+" if all(map(is_lower_better, expected.metrics)) else "-"
    source = f"[{expected.source}]({expected.link})" if expected.link else expected.source
    outcome = verdict.judge_scores(expected, summary.metrics, summary.departures)
    return [f"{figures} ({sign}{expected.tolerance:g})", source, str(outcome)]


def _make_row(recipe: Recipe, summary: Summary) -> list[str]:
    """Return a run's cells, in the order of HEADER."""
    scores = flatten_scores(summary.metrics)
    spread = flatten_scores(summary.spread)
    names = _choose_score_names(recipe, scores)
    values = []
    for name in names:
        value = f"{scores[name]:.4f}"
        if spread:
            value += f" ± {spread[name]:.4f}"
        values.append(value)
    minutes_per_seed = summary.seconds / 60 / max(1, len(summary.seeds))
    return [
        f"`{recipe.app}`",
        f"`{_format_command(summary)}`",
        f"`{_SET_NAMES.get(str(summary.data), summary.data)}`",
        ", ".join(names),
        ", ".join(values),
        *_format_comparison(recipe.expected, summary),
        f"{minutes_per_seed:.0f}",
    ]


def _format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def format_results(kind: str = "published") -> str:
    """Return the table of the runs whose recipes have that kind of figure.

    A recipe's figure is the score that it should reach. `kind` is "published" or "baseline".
    """
    rows = []
    for recipe in read_recipes():
        for summary in recipe.summaries:
            is_benchmarked = (recipe.app, recipe.name, summary.data) in _BENCHMARKED
            if recipe.kind == kind and not is_benchmarked:
                rows.append(_make_row(recipe, summary))
    return _format_markdown_table(HEADER, rows)


def format_recipes_not_run() -> str:
    """List by app the recipes that state a figure and have no run. Each source is linked once."""
    entries_by_app: dict[str, list[str]] = {}
    used_links = set()
    for recipe in read_recipes():
        if recipe.expected is None or recipe.summaries:
            continue
        first_score = next(iter(recipe.expected.metrics.values()))
        figure = f"{first_score:g}"
        link = recipe.expected.link
        if link not in used_links:
            figure = f"[{figure}]({link})"
            used_links.add(link)
        entries_by_app.setdefault(recipe.app, []).append(f"`{recipe.name}` {figure}")
    return "\n".join(f"- `{app}`: {', '.join(entries)}" for app, entries in entries_by_app.items())


def _fill_page(page: Path, parts: Mapping[str, str]) -> str:
    """Return a page's text, with each part between two `make results` comments written anew."""

    def fill(match: re.Match[str]) -> str:
        return f"{match['start']}\n{parts[match['name']]}\n{match['end']}"

    return _GENERATED_PART.sub(fill, page.read_text(encoding="utf-8"))


def format_page() -> str:
    """Return docs/results.md with current tables."""
    parts = {kind: format_results(kind) for kind in verdict.REACHED}
    parts["not run"] = format_recipes_not_run()
    parts["peers"] = _format_markdown_table(benchmark.HEADER, benchmark.build_table())
    return _fill_page(PAGE, parts)


def format_hardware_page() -> str:
    """Return docs/hardware.md with a current table of the device reports."""
    rows = device_reports.build_table()
    table = _format_markdown_table(device_reports.HEADER, rows) if rows else "There are none yet."
    return _fill_page(HARDWARE_PAGE, {"devices": table})


if __name__ == "__main__":
    write_text(PAGE, format_page())
    write_text(HARDWARE_PAGE, format_hardware_page())
    benchmark.plot(PAGE.with_name("accuracy-against-time.png"))
