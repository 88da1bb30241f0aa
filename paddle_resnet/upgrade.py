"""Turning what earlier releases of this app stored into today's form.

`common.upgrade` calls this, also for reprise-predict, so it must not import Paddle.
"""

from collections.abc import Mapping
from typing import Any

from common import upgrade

_NEW_NAMES = {
    "model_arch_name": "model",
    "crop_size": "image_size",
    "lr_scheduler": "schedule",
    "rand_crop_scale": "crop_scale",
}


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings under today's names."""
    return upgrade.rename_keys(stored, _NEW_NAMES)


def upgrade_manifest(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a manifest of format `version` in today's format.

    What format 1 did not store gets the value that was then in force.
    """
    if version > 1:
        return stored
    return upgrade.upgrade_classifier(stored, _derive_inference)


def _derive_inference(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `inference` entry of a manifest that has only its `preprocessing`.

    That entry names the ONNX file to run, and says how to prepare an image for it.
    """
    preprocessing = manifest["preprocessing"]
    network = manifest["network"]
    scale = preprocessing["normalize_scale"]
    weight_bits = manifest.get("weight_bits")  # only a network that trained in INT8 has them
    suffix = ".int8.onnx" if weight_bits else ".onnx"
    return {
        "file": network["model"] + suffix,
        "input": "data",
        "crop": "rounded_box",
        "size": preprocessing["image_size"],
        "resize_to": preprocessing["resize_short"],
        "layout": network["data_layout"],
        "channels": network["image_shape"][0],
        # Without this option, onnxruntime can overflow with 8-bit weights on some x86 CPUs.
        "session_options": {"session.x64quantprecision": "1"} if weight_bits == 8 else {},
        "mean": upgrade.to_pixel_scale(preprocessing["normalize_mean"], scale),
        "std": upgrade.to_pixel_scale(preprocessing["normalize_std"], scale),
    }
