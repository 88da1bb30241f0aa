"""Turning what earlier releases of this app stored into today's form.

`common.upgrade` calls this, also for reprise-predict, so it must not import MindSpore.
"""

from collections.abc import Mapping
from typing import Any

from common import upgrade

_NEW_NAMES = {
    "net_name": "model",
    "train_image_size": "image_size",
    "lr_max": "lr",
    "lr_decay_mode": "schedule",
    "rand_crop_scale": "crop_scale",
}
_CIFAR_SIZE = 32  # pixels


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings under today's names."""
    return upgrade.rename_keys(stored, _NEW_NAMES)


def upgrade_manifest(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a manifest of format `version` in today's format.

    What format 1 did not store gets the value that was then in force, so an old run keeps its
    rules.
    """
    if version > 1:
        return stored
    preprocessing = {"crop_fraction": upgrade.FORMAT_1_CROP_FRACTION} | stored["preprocessing"]
    return upgrade.upgrade_classifier(stored | {"preprocessing": preprocessing}, _derive_inference)


def _derive_inference(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `inference` entry that a format 1 manifest lacks, from its `preprocessing`.

    That entry names the ONNX file to run, and says how to prepare an image for it.
    """
    preprocessing = manifest["preprocessing"]
    size = preprocessing["eval_image_size"]
    # An export with the activations' ranges has an integer ONNX file, which was then the default.
    suffix = ".int8.onnx" if "activation_ranges" in manifest else ".onnx"
    inference = {
        "file": manifest["network"]["model"] + suffix,
        "input": "images",
        "crop": "centre_box",
        "size": size,
        "resize_to": size / preprocessing["crop_fraction"],
        "mean": upgrade.to_pixel_scale(preprocessing["mean"]),
        "std": upgrade.to_pixel_scale(preprocessing["deviation"]),
    }
    if preprocessing["transforms"] == "cifar10":
        inference |= {"crop": "fit", "resize_to": _CIFAR_SIZE}
    return inference
