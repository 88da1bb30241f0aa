"""The table in docs/hardware.md, of the reports in results/devices/."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.metrics import flatten_scores
from tools.device_report.report import PASSED
from tools.device_report.request import ROOT

FOLDER = ROOT / "results" / "devices"
HEADER = ("Report", "Device", "Software", "Part", "Outcome")
_NO_DEVICE = "none"  # the part ended before it named one


def build_table(folder: Path = FOLDER) -> list[list[str]]:
    """Return a row for each part of each report. A report's first row also says where it ran."""
    rows = []
    for file in sorted(folder.glob("*.json")):
        report = json.loads(file.read_bytes())
        link = f"[`{report['app']}`](../results/devices/{file.name.replace(' ', '%20')})"
        software = _describe_software(report)
        for part in report["parts"]:
            device = part.get("device") or _NO_DEVICE
            cells = [link, device, software, part["name"], _describe_outcome(report, part)]
            rows.append([cell.replace("|", r"\|") for cell in cells])
            link = software = ""
    return rows


def _describe_software(report: Mapping[str, Any]) -> str:
    """Return the framework's version, the driver's, and ours."""
    packages = [
        f"{name} {version}" for name, version in report["versions"].items() if name != "python"
    ]
    facts = packages[:1]  # an app lists its framework first
    if report["driver"]:
        facts.append(f"driver {report['driver']}")
    facts.append(f"commit {report['commit']}" if report["commit"] else f"v{report['release']}")
    return ", ".join(facts)


def _describe_outcome(report: Mapping[str, Any], part: Mapping[str, Any]) -> str:
    """Return a part's status and its main figures. A self-test has some even if it failed."""
    status: str = part["status"]
    figures = part.get("figures", {})
    data = "generated data" if report["data"] == "generated" else "real data"
    if "rows" in figures:
        switches_by_result: dict[str, list[str]] = {}
        for row in figures["rows"]:
            switches_by_result.setdefault(row["result"], []).append(f"`{row['switch']}`")
        lists = (f"{result}: {', '.join(names)}" for result, names in switches_by_result.items())
        return f"{status}; {'; '.join(lists)}"
    if status != PASSED:
        return status
    if speeds := figures.get("samples_per_second"):
        rates = ", ".join(f"{title} {speed:,.0f}" for title, speed in speeds.items())
        return f"{status}; samples/s on {data}: {rates}"
    if scores := flatten_scores(figures.get("metrics", {})):
        name, score = next(iter(scores.items()))
        return f"{status}; {name} {score:.4f} on {data}, in {figures['seconds']:.0f} s"
    return status
