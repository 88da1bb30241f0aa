"""The report's sections about the search and the sizes, as HTML.

A `History` has each epoch's scores. "val.top1" is that of the hard weights, each at its best level,
and "soft.top1" that of the soft weights, which training sees.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from common.run import report
from mindspore_slb.deploy.records import OtherTop1, Sizes
from mindspore_slb.engine.schedules import Schedule

History = Sequence[Mapping[str, float]]

_TEMPERATURE_POINTS = 100
_BYTES_PER_MB = 1e6


def build_sections(schedule: Schedule, history: History, sizes: Sizes) -> dict[str, str]:
    """Return each section by its title. The report leaves out an empty one."""
    search_charts = ""
    if not schedule.config.is_float:
        search_charts = _draw_temperature(schedule) + _draw_soft_and_hard_top1(history)
    return {
        "Sizes": _tabulate_sizes(sizes),
        "Curves": report.draw_history(history, "top1"),
        "The search": search_charts,
    }


def compare_accuracy_and_size(top1: float, others: OtherTop1, sizes: Sizes) -> str:
    """Return a table and a chart of each stage from the float network to the final `top1`.

    `others` has the top-1 of the earlier stages.
    """
    float_mb = sizes.float_network / _BYTES_PER_MB
    packed_mb = sizes.packed_file / _BYTES_PER_MB
    stages = {
        "the float network": (float_mb, others.float),
        "plain rounding": (packed_mb, others.rounded),
        "fitted layer by layer": (packed_mb, others.fitted),
        "the search": (packed_mb, top1),
    }
    rows = []
    points = {}
    for title, (megabytes, score) in stages.items():
        assert score is not None, "a search from float weights scores all of its stages"
        rows.append((title, f"{megabytes:.2f}", f"{score:.3f}"))
        points[title] = ([megabytes], [score])
    table = report.format_table(("", "MB", "top-1"), rows)
    return table + report.draw_chart("validation top1", "MB", points, marker="o")


def _tabulate_sizes(sizes: Sizes) -> str:
    def format_row(title: str, float_bytes: int, packed_bytes: int) -> tuple[str, ...]:
        return title, f"{float_bytes:,}", f"{packed_bytes:,}", f"{float_bytes / packed_bytes:.1f}"

    rows = [
        format_row("convolution weights", sizes.float_convolutions, sizes.packed_convolutions),
        format_row("whole network", sizes.float_network, sizes.packed_file),
    ]
    return report.format_table(("", "float32 bytes", "packed bytes", "times smaller"), rows)


def _draw_temperature(schedule: Schedule) -> str:
    """Return a chart of the temperature over the search's epochs, on a logarithmic scale.

    The *end flag* in its title is Huawei's word for the end of the search.
    """
    last_step = schedule.search_epochs * schedule.steps_per_epoch - 1
    steps = np.linspace(0, last_step, _TEMPERATURE_POINTS).astype(int)
    epochs = ((steps + 1) / schedule.steps_per_epoch).tolist()
    temperatures = [schedule.compute_temperature(step) for step in steps]
    curves = {"T": (epochs, temperatures)}
    return report.draw_chart("temperature, until the end flag", "epoch", curves, "log")


def _draw_soft_and_hard_top1(history: History) -> str:
    """Return a chart of the validation top-1 with soft and with hard weights, and of their gap."""
    scored = [entry for entry in history if "val.top1" in entry]
    if len(scored) < 2:  # one point is no curve
        return ""
    epochs = [entry["epoch"] + 1 for entry in scored]
    hard = [entry["val.top1"] for entry in scored]
    soft = [entry.get("soft.top1", entry["val.top1"]) for entry in scored]  # equal after the search
    curves = {
        "soft weights": (epochs, soft),
        "hard weights": (epochs, hard),
        "gap": (epochs, np.subtract(soft, hard).tolist()),
    }
    return report.draw_chart("validation top1", "epoch", curves)
