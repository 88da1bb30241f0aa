"""What the apps do alike with saved weights: describe them, and find their run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common import settings
from common.data import seen
from common.data.seen import Seen
from common.protocols import RunConfig
from common.run import run_folder


def start_manifest(
    app: str, config: RunConfig, network: Iterable[str], preprocessing: Iterable[str]
) -> dict[str, Any]:
    """Start a manifest with the named settings, which make saved weights usable alone."""
    values = settings.to_dict(config)
    return {
        "app": app,
        "network": {name: values[name] for name in network},
        "preprocessing": {name: values[name] for name in preprocessing},
    }


def find_run_settings(weights: Path, app: str) -> dict[str, Any]:
    """Return the settings of the run that holds a file of weights, or {} if it lies in none."""
    runs = (run_folder.read_settings(folder, app) for folder in weights.parents[:3])
    return next(filter(None, runs), {})


def find_seen_record(config: RunConfig, resumes: bool) -> Seen | None:
    """Return what the run in --out has seen if it `resumes`, and else the weights that it names."""
    places = (
        [config.out]
        if resumes and config.out
        else map(Path, settings.get_starting_weights(config).values())
    )
    return next(filter(None, map(seen.of_weights, places)), None)
