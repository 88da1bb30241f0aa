"""make results: writes the tables in docs/results.md from recipes/ and results/, and its plot."""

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
from tools.benchmark.comparisons import PHOTOS, SCANS

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "results.md"
HEADER = ("App", "Command", "Score", "Ours", "Figure", "Source", "Verdict", "Minutes")
_SHOWN = {"balanced_accuracy": "balanced_accuracy|top1", "mean_ap": "mean_ap"}  # by the first score
_DOWNLOADS = dict([PHOTOS, SCANS], imagenette="imagenette-subset", cifar10="cifar10-subset")


class Recipe(NamedTuple):
    app: str
    name: str
    expected: verdict.Expected | None
    summaries: list[Summary]

    @property
    def kind(self) -> str:
        return self.expected.kind if self.expected else "baseline"


def _expected(block: Mapping[str, Any]) -> verdict.Expected:
    figures = {name: float(value) for name, value in flatten_scores(block["metrics"]).items()}
    tolerance, link = float(block["tolerance"]), block.get("link", "")
    return verdict.Expected(figures, tolerance, block["source"], {}, {}, block["kind"], {}, link)


def read_recipes() -> Iterator[Recipe]:
    for app in (run.parent for run in sorted(ROOT.glob("*/run.sh"))):
        summaries = [
            Summary.read(json.loads(path.read_bytes()), path)
            for path in sorted(app.glob("results/*.json"))
        ]
        files = {path.stem: path for path in app.glob("recipes/*.yaml")}
        if unknown := {str(summary.recipe) for summary in summaries} - files.keys():
            raise SystemExit(f"{app.name}: there is no recipe for {', '.join(unknown)}.")
        for name in sorted(files):
            block = recipes.read_yaml(files[name]).get("expected")
            own = [summary for summary in summaries if summary.recipe == name]
            yield Recipe(app.name, name, _expected(block) if block else None, own)


def _command(summary: Summary) -> str:
    """Return the run's command, with a download in the place of its folder where there is one."""
    words = summary.command.removeprefix("bash run.sh ")
    download = _DOWNLOADS.get(str(summary.data))
    data = f"--dataset {download}" if download else f"--data {summary.data}"
    return re.sub(r" --out \S+", "", re.sub(r"--data \S+", data, words))


def _source(expected: verdict.Expected) -> str:
    return f"[{expected.source}]({expected.link})" if expected.link else expected.source


def _row(recipe: Recipe, summary: Summary) -> list[str]:
    expected, metrics = recipe.expected, flatten_scores(summary.metrics)
    spread = flatten_scores(summary.spread)
    shown = _SHOWN.get(next(iter(metrics)), r"dice\.|top1")
    names = list(expected.metrics) if expected else [n for n in metrics if re.match(shown, n)]
    ours = [f"{metrics[n]:.4f}" + (f" ± {spread[n]:.4f}" if spread else "") for n in names]
    held = ["", "", ""]
    if expected:
        figures = ", ".join(f"{value:g}" for value in expected.metrics.values())
        judged = verdict.judge_scores(expected, metrics, summary.departures)
        sign = "+" if all(map(is_lower_better, expected.metrics)) else "-"
        held = [f"{figures} ({sign}{expected.tolerance:g})", _source(expected), str(judged)]
    minutes = summary.seconds / 60 / max(1, len(summary.seeds))
    run = [f"`{recipe.app}`", f"`{_command(summary)}`", ", ".join(names), ", ".join(ours)]
    return [*run, *held, f"{minutes:.0f}"]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def table(kind: str = "published") -> str:
    own = [recipe for recipe in read_recipes() if recipe.kind == kind]
    return _table(HEADER, [_row(recipe, summary) for recipe in own for summary in recipe.summaries])


def not_run() -> str:
    """Return a line for each app, in which each source is linked once."""
    by_app: dict[str, list[str]] = {}
    linked = set()
    for recipe in read_recipes():
        if (expected := recipe.expected) and not recipe.summaries:
            figure = f"{expected.metrics['top1']:g}"
            figure = figure if expected.link in linked else f"[{figure}]({expected.link})"
            by_app.setdefault(recipe.app, []).append(f"`{recipe.name}` {figure}")
            linked.add(expected.link)
    return "\n".join(f"- `{app}`: {', '.join(entries)}" for app, entries in by_app.items())


def page() -> str:
    parts = {kind: table(kind) for kind in verdict.REACHED} | {"not run": not_run()}
    parts["peers"] = _table(benchmark.HEADER, benchmark.rows())
    return re.sub(
        r"(<!-- make results: ([\w ]+) -->).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{parts[found[2]]}\n{found[3]}",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    write_text(PAGE, page())
    benchmark.plot(PAGE.with_name("accuracy-against-time.png"))
