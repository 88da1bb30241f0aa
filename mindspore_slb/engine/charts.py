"""The report's sections about the search and the sizes."""

from collections.abc import Mapping, Sequence

import numpy as np

from common.run import report
from mindspore_slb.config import FLOAT
from mindspore_slb.engine.schedules import Schedule

_STAGES = {
    FLOAT: "the float network",
    "rounded": "plain rounding",
    "fitted": "fitted layer by layer",
    "searched": "the search",
}


def sections(
    schedule: Schedule, history: Sequence[Mapping[str, float]], sizes: Mapping[str, int]
) -> dict[str, str]:
    rows = [
        (title, f"{plain:,}", f"{packed:,}", f"{plain / packed:.1f}")
        for title, plain, packed in (
            ("convolution weights", sizes["float_convolutions"], sizes["packed_convolutions"]),
            ("whole network", sizes["float_network"], sizes["packed_file"]),
        )
    ]
    return {
        "Sizes": report.format_table(("", "float32 bytes", "packed bytes", "times smaller"), rows),
        "Curves": report.draw_history(history, "top1"),
        "The search": "" if schedule.config.quant_type == FLOAT else _search(schedule, history),
    }


def by_size(scores: Mapping[str, float], sizes: Mapping[str, int]) -> str:
    """Top-1 against the file's size, for the `scores` of the keys of _STAGES."""
    points = {
        title: (sizes["float_network" if key == FLOAT else "packed_file"] / 1e6, scores[key])
        for key, title in _STAGES.items()
    }
    rows = [(title, f"{size:.2f}", f"{top1:.3f}") for title, (size, top1) in points.items()]
    curves = {title: ([size], [top1]) for title, (size, top1) in points.items()}
    chart = report.draw_chart("validation top1", "MB", curves, marker="o")
    return report.format_table(("", "MB", "top-1"), rows) + chart


def _search(schedule: Schedule, history: Sequence[Mapping[str, float]]) -> str:
    steps = np.linspace(0, schedule.search_epochs * schedule.steps_per_epoch - 1, 100).astype(int)
    epochs = ((steps + 1) / schedule.steps_per_epoch).tolist()
    temperature = {"T": (epochs, [schedule.temperature(step) for step in steps])}
    charts = report.draw_chart("temperature, until the end flag", "epoch", temperature, "log")
    if scored := [entry for entry in history if "val.top1" in entry]:
        epochs = [entry["epoch"] + 1 for entry in scored]
        hard = [entry["val.top1"] for entry in scored]
        soft = [entry.get("soft.top1", entry["val.top1"]) for entry in scored]
        curves = {"soft weights": (epochs, soft), "hard weights": (epochs, hard)}
        curves["gap"] = (epochs, np.subtract(soft, hard).tolist())
        charts += report.draw_chart("validation top1", "epoch", curves)
    return charts
