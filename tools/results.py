"""make results: writes the table in docs/results.md from the apps' recipes/ and results/."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from common.cli import recipes
from common.files import write_text
from common.metrics import flat

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "results.md"
START, END = "<!-- make results -->", "<!-- end -->"
HEADER = ("App", "Recipe", "Stated figure", "Ours", "Verdict", "Hardware", "Minutes", "Command")


def _command(summary: Mapping[str, Any]) -> str:
    words = shlex.split(summary["command"].removeprefix("bash run.sh "))
    pairs = zip(["", *words], words, strict=False)
    return " ".join("DIR" if f == "--data" else w for f, w in pairs if "--out" not in (f, w))


def _measured(summary: Mapping[str, Any], names: list[str]) -> list[str]:
    metrics, machine = flat(summary["metrics"]), summary["hardware"]
    device = machine["device"]
    if device == "cpu":
        cores = machine["cores"]
        device = f"{cores} {'core' if cores == 1 else 'cores'}, {machine['cpu']}"
    return [
        ", ".join(f"{metrics[name]:.4f}" for name in names),
        summary["verdict"] or "",
        device,
        f"{summary['seconds'] / 60:.0f}",
        f"`{_command(summary)}`",
    ]


def _rows(app: Path, sources: list[str]) -> Iterator[list[str]]:
    """A row for each stated figure, whose source is added to `sources`, and each other result."""
    summaries = [json.loads(path.read_bytes()) for path in sorted(app.glob("results/*.json"))]
    by_recipe = {summary["recipe"]: summary for summary in summaries}
    for recipe in sorted(app.glob("recipes/*.yaml"), key=lambda path: path.stem):
        written = recipes.read_yaml(recipe)
        if not (expected := written.get("expected")):  # it is for any data
            by_recipe.pop(recipe.stem, None)
            for own in (one for one in summaries if one["recipe"] == recipe.stem):
                names = [name for name in flat(own["metrics"]) if re.match(r"dice\.|top1", name)]
                where = f"`{recipe.stem}` on {own['data']}"
                yield [f"`{app.name}`", where, f"none; {', '.join(names)}", *_measured(own, names)]
            continue
        if expected["source"] not in sources:
            sources.append(expected["source"])
        figures = flat(expected["metrics"])
        stated = ", ".join(f"{name} {value}" for name, value in figures.items())
        stated += f" (-{expected['tolerance']}) [{sources.index(expected['source']) + 1}]"
        command = "finetune" if written.get("stage") == "finetune" else "train"
        found = ["", "not run", "", "", f"`{command} --recipe {recipe.stem} --data DIR`"]
        if summary := by_recipe.pop(recipe.stem, None):
            found = _measured(summary, list(figures))
        yield [f"`{app.name}`", f"`{recipe.stem}`", stated, *found]
    if by_recipe:
        raise SystemExit(f"{app.name}: there is no recipe for {', '.join(by_recipe)}.")


def table() -> str:
    sources: list[str] = []
    rows = [row for run in sorted(ROOT.glob("*/run.sh")) for row in _rows(run.parent, sources)]
    rows.sort(key=lambda row: "not run" in row)
    lines = ["| " + " | ".join(cells) + " |" for cells in (HEADER, ["---"] * len(HEADER), *rows)]
    return "\n".join([*lines, "", *(f"{n}. {text}" for n, text in enumerate(sources, start=1))])


def page() -> str:
    text = PAGE.read_text(encoding="utf-8")
    return re.sub(f"{START}.*{END}", lambda _: f"{START}\n{table()}\n{END}", text, flags=re.DOTALL)


if __name__ == "__main__":
    write_text(PAGE, page())
