"""predict on an export's float ONNX file, which a CPU loads and runs sooner than a framework."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import checkpoints, settings
from common.deploy.classifier_part import is_classifier
from common.deploy.predict import predict as predict_with_export
from common.distributed import accelerators
from common.errors import UsageError, show

# Any other setting, such as a size or a precision, is for the framework to follow.
_FOLLOWED_SETTINGS = {"checkpoint", "out", "device", "heat_maps", "skip_bad_files"}


def _has_current_export(app: str, place: Path) -> bool:
    """Return whether `place` is an export with an ONNX file, or a run with an up-to-date one."""
    if not place.is_dir():
        return False
    try:
        export = checkpoints.open_export(place).manifest
    except UsageError:
        return False  # the app will use a checkpoint, or say what is wrong
    newest = checkpoints.find_manifest(place)
    if not newest or newest.weights_sha256 != export.weights_sha256:
        return False
    has_onnx = any(name.endswith(".onnx") for name in export.files)
    return export.app == app and is_classifier(export) and has_onnx


def is_chosen(app: str, command: str, config: Any) -> bool:
    """Return whether the command is a predict that needs no framework."""
    if command != "predict" or not config.checkpoint:
        return False
    if not settings.get_given_names(config) <= _FOLLOWED_SETTINGS:
        return False
    return accelerators.is_surely_cpu(config.device) and _has_current_export(app, config.checkpoint)


def predict(
    config: Any, places: Sequence[Path], *, heat_maps: bool = False
) -> list[dict[str, Any]]:
    """Classify the images in `places`, in float even if the export also has an INT8 file."""
    show("Using the export's ONNX file, in onnxruntime on the CPU")
    return predict_with_export(config, places, int8=False, heat_maps=heat_maps)
