"""What the apps do alike with saved weights: describe them, check an export, find their data."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings
from common.checkpoints import revision_of
from common.data import datasets
from common.data.image_folders import was_divided
from common.errors import RunError, UsageError
from common.protocols import AnyClassifierConfig, ProcessGroup, RunConfig
from common.run import run_folder

# The settings that name a run's images.
DATA = ("data", "dataset", "train_labels", "val_labels", "skip_bad_files")


def manifest_of(
    app: str, config: RunConfig, network: Iterable[str], preprocessing: Iterable[str]
) -> dict[str, Any]:
    """Start a manifest with the named settings, which make saved weights usable alone."""
    values = settings.to_dict(config)
    return {
        "app": app,
        "network": {name: values[name] for name in network},
        "preprocessing": {name: values[name] for name in preprocessing},
    }


def origin_of(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an export keeps of how its weights' images were divided and read."""
    kept = {name: manifest.get(name) for name in ("held_out", "reading")}
    return kept | {"revision": revision_of(manifest)}


def check_export(name: str, logits: Any, expected: NDArray[Any], tolerance: float) -> None:
    """Raise unless an exported file's logits are the network's, within a share of the largest."""
    error = float(np.abs(logits - expected).max())
    if not error <= tolerance * max(1.0, np.abs(expected).max()):
        raise RunError(f"{name} is {error:.2g} from the network, so the export was not kept.")


def with_data_of_run(
    config: AnyClassifierConfig, group: ProcessGroup, weights: Path, manifest: Mapping[str, Any]
) -> AnyClassifierConfig:
    """Without --data, take the data of the run that wrote `weights`; divide it as that run did."""
    folders = weights.parents[:3] if manifest else ()
    run = next(
        filter(None, (run_folder.stored_settings(f, manifest["app"]) for f in folders)), None
    )
    is_test = getattr(config, "eval_split", "") == "test"  # then the run's val split is not used
    if run and config.data is None:
        config = settings.inherit(config, run, set(DATA) - {"val_labels"} if is_test else DATA)
    config = datasets.located(config)
    if config.data is None:
        raise UsageError("these weights come with no run, so give --data DIR.")
    if (held_out := manifest.get("held_out")) and not is_test:
        table, revision = getattr(config, "train_labels", None), revision_of(manifest)
        if was_divided(
            config.data, manifest["classes"], held_out, train_labels=table, revision=revision
        ):
            return settings.inherit(config, held_out, ("val_fraction", "seed"))
        group.info(f"{config.data} is not what the run divided; images it trained on may count.")
    return config
