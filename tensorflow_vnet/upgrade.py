"""Turning V-Net's manifests of earlier releases into today's. `common.upgrade` calls this."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

_LITERAL_READING = {"case_rules": "literal", "correct_ct": False}
_DIGEST_LENGTH = 16  # hexadecimal digits
_FIRST_PLAN = {"twins": [], "smoothness": 0.0}


def _hash_names(held_out: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a first-version manifest's `held_out` into today's, which holds no case names.

    Each held-out name becomes its digest. Of each training case, only its scan's digest is kept.
    """
    names = [
        hashlib.sha256(os.fsencode(name)).hexdigest()[:_DIGEST_LENGTH] for name in held_out["cases"]
    ]
    scans = [digest[:_DIGEST_LENGTH] for digest in held_out.get("trained", {}).values()]
    return {"sha256": held_out["sha256"], "cases": names, "trained": scans}


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings under today's names. V-Net has renamed none."""
    return dict(stored)


def upgrade_recipe(written: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe without `whole_labels`, which a run's config.yaml used to list.

    It is a result of training and no setting. The run's manifests hold it.
    """
    return {name: value for name, value in written.items() if name != "whole_labels"}


def upgrade_manifest(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a stored manifest of format `version` in today's format.

    Settings that did not exist then get the values that keep the run reading its data as it did.
    """
    upgraded = dict(stored)
    if version == 1:
        upgraded["held_out"] = _hash_names(stored["held_out"])
        upgraded["preprocessing"] = stored["preprocessing"] | _LITERAL_READING
    if "settings" in stored:
        upgraded["settings"] = {"dicom_rules": "basic"} | stored["settings"]
        upgraded["settings"].setdefault("structure_rules", "basic")
        upgraded["settings"].setdefault("flat", False)
        if version == 1:
            upgraded["settings"] |= _LITERAL_READING | _FIRST_PLAN
    return upgraded
