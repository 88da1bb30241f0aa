"""Turning what earlier releases of this app stored into today's form.

`common.upgrade` calls this, also for reprise-predict, so it must not import TensorFlow.
"""

from collections.abc import Mapping
from typing import Any

from common import upgrade

_NEW_NAMES = {
    "depth": "model",
    "learning_rate": "lr",
    "lr_schedule": "schedule",
    "rand_crop_scale": "crop_scale",
}


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings under today's names."""
    renamed = upgrade.rename_keys(stored, _NEW_NAMES)
    if "depth" in stored:
        renamed["model"] = f"resnet{stored['depth']}"
    return renamed


def upgrade_manifest(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a manifest of format `version` in today's format.

    What format 1 did not store gets the value that was then in force, so an old run keeps its
    rules.
    """
    if version > 1:
        return stored
    upgraded = dict(stored)
    upgraded["network"] = {"resnet_version": "slim"} | stored["network"]
    default_crop = {"crop_fraction": upgrade.FORMAT_1_CROP_FRACTION}
    upgraded["preprocessing"] = default_crop | stored["preprocessing"]
    if "settings" in stored:
        # Where gradients were summed over the replicas, they were averaged over micro-batches.
        method = stored["settings"].get("communication_gradients_reduce_method")
        upgraded["settings"] = stored["settings"] | {"averages_micro_batches": method == "sum"}
    return upgrade.upgrade_classifier(upgraded, _derive_inference)


def _derive_inference(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `inference` entry that a format 1 manifest lacks, from its `preprocessing`.

    That entry names the ONNX file to run, and says how to prepare an image for it.
    """
    preprocessing = manifest["preprocessing"]
    size = preprocessing["image_size"]
    return {
        "file": "model.onnx",
        "input": "images",
        "crop": "centre_box",
        "size": size,
        "resize_to": size / preprocessing["crop_fraction"],
        # The network normalises its input itself.
        "mean": [0.0, 0.0, 0.0],
        "std": [1.0, 1.0, 1.0],
    }
