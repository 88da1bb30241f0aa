"""Turning what earlier releases stored into today's form, at the moment that it is read.

This module has the rules that apps share. What only one app knows is in that app's `upgrade.py`,
which imports no framework, and has the two functions of `AppUpgrade`.

Format 1 had two revisions. Release 0.1 wrote no `revision` key and no checksum.
"""

import importlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

FORMAT_VERSION = 2  # of manifests and of packed files
RETIRED = frozenset({"folder_rules"})  # settings that stored runs and their recipes still have

_ROOT = Path(__file__).parents[1]  # the apps' folders lie beside this package
_SECTIONS_OF_SETTINGS = ("settings", "network", "preprocessing")
_KEYS_TO_USE_WEIGHTS = {"network", "preprocessing", "classes", "weights_sha256"}
_KEYS_TO_RESUME = {"settings", "data", "epoch", "samples", "seconds", "history"}

# In format 1, a classifier held out single files, whatever their groups.
_CLASSIFIER_HOLD_OUT = {"score_seen": True}
_CLASSIFIER_TRAINING = {"flip": True, "whole_picture": False, "keep_probe": False}
FORMAT_1_CROP_FRACTION = 0.875  # of the test transform, before that was a setting


class AppUpgrade(Protocol):
    """The module `upgrade` of an app."""

    def upgrade_settings(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return stored settings under today's names."""

    def upgrade_manifest(self, stored: dict[str, Any], version: int) -> dict[str, Any]:
        """Finish upgrading a manifest, whose settings already have today's names."""


def _import_app_upgrade(app: str) -> AppUpgrade | None:
    """Import an app's own rules, or return None if that app is not here.

    The name comes from a file, so nothing is imported but an app beside this package.
    """
    folder = _ROOT / app
    is_app = app.isidentifier() and (folder / "recipes").is_dir()
    if not is_app or not (folder / "upgrade.py").is_file():
        return None
    module: AppUpgrade = importlib.import_module(f"{app}.upgrade")
    return module


def rename_keys(stored: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in stored.items()}


def upgrade_settings(stored: Mapping[str, Any], app: str) -> dict[str, Any]:
    """Return an app's stored settings under today's names, without the retired ones."""
    current = {name: value for name, value in stored.items() if name not in RETIRED}
    app_upgrade = _import_app_upgrade(app)
    return app_upgrade.upgrade_settings(current) if app_upgrade else current


def upgrade_manifest(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert a manifest, or the header of a packed file, from format `version` to today's."""
    app = stored.get("app", "")
    upgraded = stored
    if version == 1:
        upgraded = _upgrade_shared_keys(stored, app)
    app_upgrade = _import_app_upgrade(app)
    if app_upgrade:
        upgraded = app_upgrade.upgrade_manifest(upgraded, version)
    elif version == 1 and "inference" in stored:
        # Only a classifier has `inference`, which says how to prepare an image for it. One app
        # may use another's classifier without having that app's folder.
        upgraded = upgrade_classifier(upgraded, lambda manifest: manifest["inference"])
    if version == 1:
        upgraded.pop("revision", None)
    return upgraded


def lacks_rules_for(manifest: Mapping[str, Any]) -> bool:
    """Return whether a manifest is of an old format, and its app is not here to upgrade it."""
    is_old = manifest.get("format_version", FORMAT_VERSION) < FORMAT_VERSION
    return is_old and _import_app_upgrade(manifest["app"]) is None


def _is_of_first_release(stored: Mapping[str, Any]) -> bool:
    """Return whether a manifest of format 1 is of revision 1, which wrote no `revision` key."""
    return bool(stored.get("revision", 1) == 1)


def _upgrade_shared_keys(stored: Mapping[str, Any], app: str) -> dict[str, Any]:
    """Rename the settings in a manifest of format 1, and add what all checkpoints have today."""
    upgraded = dict(stored)
    for section in _SECTIONS_OF_SETTINGS:
        if section in stored:
            upgraded[section] = upgrade_settings(stored[section], app)
    if "settings" in stored:
        # Format 1 also scored examples that the weights had trained on. Release 0.1 did not
        # recompute batch normalisation's statistics after a short training.
        upgraded["settings"]["score_seen"] = True
        upgraded["settings"]["recalibrate_short"] = not _is_of_first_release(stored)
        upgraded.setdefault("log", None)
        upgraded.setdefault("periodic", [])
    return upgraded


def upgrade_classifier(
    stored: Mapping[str, Any], derive_inference: Callable[[Mapping[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Add to a classifier's manifest of format 1 the rules by which it read and divided images.

    `derive_inference` returns the `inference` entry for a manifest that is too old to have one.
    """
    upgraded = dict(stored)
    upgraded["preprocessing"] = stored["preprocessing"] | {"whole_picture": False}
    # `held_out` says how the run chose its validation split, if it chose one itself.
    upgraded["held_out"] = None
    if stored.get("held_out"):
        upgraded["held_out"] = stored["held_out"] | _CLASSIFIER_HOLD_OUT
    if "settings" in stored:
        upgraded["settings"] = stored["settings"] | _CLASSIFIER_TRAINING

    reading = stored.get("reading")  # how image files are decoded
    if not reading:
        # Release 0.1 dropped an image's transparency, and 0.2 drew it on white.
        alpha = "drop" if _is_of_first_release(stored) else "white"
        reading = {"alpha": alpha, "pixel_range": None}
    upgraded["reading"] = reading | {"is_literal": True}

    if not stored.get("inference"):
        upgraded["inference"] = derive_inference(upgraded)
    return upgraded


def to_pixel_scale(values: Iterable[float], scale: float = 1 / 255) -> list[float]:
    """Convert means or standard deviations to the scale of pixels from 0 to 255.

    The `values` are those of pixels that were first multiplied by `scale`.
    """
    return [value / scale for value in values]


def is_whole_without_checksum(stored: Mapping[str, Any]) -> bool:
    """Return whether a manifest is a complete one of release 0.1, which had no checksum."""
    if stored["format_version"] > 1 or "revision" in stored:
        return False
    if not stored.keys() >= _KEYS_TO_USE_WEIGHTS:
        return False
    if stored["kind"] == "export":
        return True
    if not stored.keys() >= _KEYS_TO_RESUME:
        return False
    # A whole checkpoint's history of scores ends with its own epoch.
    return bool(stored["history"][-1]["epoch"] == stored["epoch"])


def is_same_file(name: str, stored: str, now: str) -> bool:
    """Return whether two entries of a run's list of files, each `label:size:digest`, agree.

    For a large data set, earlier releases stored the digests of only some files. The other entries
    end with the second colon.

    `name` is the file's name, `stored` its entry from the run's start, and `now` its entry today.
    """
    lacks_digest = stored.endswith(":")
    if lacks_digest and ".parquet/" in name:  # its size was only the mean of the shard's images
        # So only the labels are compared.
        return stored.partition(":")[0] == now.partition(":")[0]
    # A stored entry without a digest is the start of today's, and one with a digest is all of it.
    return now.startswith(stored)


def extract_digests(entries: Iterable[str]) -> list[str]:
    """Return the digest in each `label:size:digest` entry, or [] if any entry lacks one."""
    digests = [entry.rpartition(":")[2] for entry in entries]
    return digests if all(digests) else []
