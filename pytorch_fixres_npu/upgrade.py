"""Turning what earlier releases of this app stored into today's form.

`common.upgrade` calls this, also for reprise-predict, so it must not import PyTorch.
"""

from collections.abc import Mapping
from typing import Any

from common import upgrade

_NEW_NAMES = {"architecture": "model", "input_size": "image_size", "learning_rate": "lr"}
_ROUNDING_MARGIN = 1e-6  # a quotient that should be whole must not be rounded down


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings under today's names."""
    return upgrade.rename_keys(stored, _NEW_NAMES)


def upgrade_manifest(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a manifest of that format `version` in today's form.

    Settings that were added since get the values by which its run was trained.
    """
    if version > 1:
        return stored
    preprocessing = {"crop_fraction": upgrade.FORMAT_1_CROP_FRACTION} | stored["preprocessing"]
    return upgrade.upgrade_classifier(stored | {"preprocessing": preprocessing}, _derive_inference)


def _derive_inference(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `inference` entry of a manifest that has only its `preprocessing`."""
    preprocessing = manifest["preprocessing"]
    size = preprocessing["image_size"]
    return {
        "file": "model.onnx",
        "input": "images",
        "crop": "resize_then_crop",
        "size": size,
        "resize_to": int(size / preprocessing["crop_fraction"] + _ROUNDING_MARGIN),
        "resize_side": preprocessing["resize"],
        "mean": upgrade.to_pixel_scale(preprocessing["mean"]),
        "std": upgrade.to_pixel_scale(preprocessing["std"]),
    }
