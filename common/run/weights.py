"""What the apps do alike with saved weights: describe them, and find their run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common import settings
from common.data import seen
from common.data.seen import Seen
from common.protocols import RunConfig
from common.run import run_folder

_RUN_DEPTH = 3  # weights lie at most this deep in a run, as in RUN/checkpoints/7/FILE


def start_manifest(
    app: str, config: RunConfig, network: Iterable[str], preprocessing: Iterable[str]
) -> dict[str, Any]:
    """Return the first keys of a manifest: what is needed to use saved weights alone.

    `network` names the settings that build the network, and `preprocessing` those that prepare its
    input. Their values are taken from `config`.
    """
    values = settings.to_dict(config)
    return {
        "app": app,
        "network": {name: values[name] for name in network},
        "preprocessing": {name: values[name] for name in preprocessing},
    }


def find_run_settings(weights: Path, app: str) -> dict[str, Any]:
    """Return the settings of the run that holds a file of weights, or {} if it lies in none."""
    runs = (run_folder.read_settings(folder, app) for folder in weights.parents[:_RUN_DEPTH])
    return next(filter(None, runs), {})


def find_seen_record(config: RunConfig, *, resumes: bool) -> Seen | None:
    """Return the record of the examples that the command's weights have seen, if they have one.

    Those weights are the run's in --out if it `resumes`, and else the ones that it starts from.
    """
    if resumes and config.out:
        return seen.read_for_weights(config.out)
    for place in settings.get_starting_weights(config).values():
        if record := seen.read_for_weights(Path(place)):
            return record
    return None
