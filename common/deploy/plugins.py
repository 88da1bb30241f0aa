"""Finding what an app offers to reprise-predict and to `Classifier`, by its entry point."""

import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any

_PROJECT_FILE = Path(__file__).resolve().parents[2] / "pyproject.toml"


def _read_declared(group: str) -> dict[str, str]:
    """Return a group's entry points in pyproject.toml, for a clone that is not installed."""
    if not _PROJECT_FILE.is_file():
        return {}
    project = tomllib.loads(_PROJECT_FILE.read_text(encoding="utf-8")).get("project", {})
    if project.get("name") != "reprise":
        return {}
    return dict(project["entry-points"].get(group, {}))


def load(group: str, name: str) -> Any:
    """Import and return what the entry point `name` of a `group` points to, or None."""
    target = _read_declared(group).get(name)
    if target:
        return metadata.EntryPoint(name, target, group).load()
    installed = metadata.entry_points(group=group, name=name)
    return next((entry_point.load() for entry_point in installed), None)
