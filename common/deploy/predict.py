"""reprise-predict, and the apps' predict where it needs no framework."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import __version__, checkpoints
from common.deploy import plugins
from common.errors import UsageError, run_for_exit_status, show

_FEW_IMAGES = 5  # for fewer, optimising the network takes longer than it saves


@dataclass
class SingleProcess:
    """The process group of a command that starts no framework."""

    is_quiet: bool = False
    warnings: tuple[str, ...] = ()

    rank = 0
    size = 1
    is_main = True
    device_name = "cpu"

    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(values, np.float64)

    def barrier(self) -> None:
        """There is no other rank to wait for."""

    def info(self, text: str) -> None:
        if not self.is_quiet:
            show(text)


def predict(
    config: Any, places: Sequence[Path], *, int8: bool = True, heat_maps: bool = False
) -> list[dict[str, Any]]:
    """Classify the images in `places`, which are files or folders, and return their records.

    The records are written to predictions.jsonl and, with `heat_maps`, each image gets an overlay.
    Without `int8`, the float file is used even if the export has one in INT8.
    """
    try:
        from common.deploy.classifier import Classifier, read_manifest
        from common.images import predicting
        from common.images.results import prediction_file
        from common.images.results.overlay_files import OverlayFiles
    except ModuleNotFoundError as error:
        raise UsageError(f'{error}: pip install "reprise[predict]"') from error
    manifest = read_manifest(config.checkpoint)
    # Refuse now, and not after the work, if the results cannot go there.
    prediction_file.check_place(config.out)
    split = predicting.list_inputs(config, SingleProcess(), places, manifest)
    overlays = OverlayFiles(config.out, split) if heat_maps else None
    classifier = Classifier(config.checkpoint, int8=int8, quick_start=len(split) < _FEW_IMAGES)
    classes = predicting.name_outputs(config, manifest, len(classifier.classes))
    new_names = dict(zip(classifier.classes, classes, strict=True))  # --classes may rename them
    loaders = (partial(split.image, item) for item in range(len(split)))
    predictions = classifier.load_and_predict(loaders, heat_maps=heat_maps)
    records = []
    for item, prediction in enumerate(predictions):
        record: dict[str, Any] = {
            "file": split.files[item],
            "classes": [new_names[name] for name in prediction.classes],
            "scores": prediction.scores,
        }
        if classifier.is_calibrated:
            record["unknown"] = prediction.unknown
        if prediction.labels is not None:
            record["labels"] = [new_names[name] for name in prediction.labels]
        if prediction.flagged is not None:
            record["flagged"] = [new_names[name] for name in prediction.flagged]
        if overlays and prediction.heat_map is not None:
            record |= overlays.write(item, prediction.heat_map, classifier.inference)
        records.append(record)
    prediction_file.write(config.out, records)
    return records


def _find_command(argv: Sequence[str]) -> Any:
    """Return the command that the app of --checkpoint has registered, or None.

    An app does that if its exports are no classifiers.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--checkpoint", type=Path, nargs="?")
    flags, _other_words = parser.parse_known_args(argv)
    if not flags.checkpoint:
        return None
    # A folder of several runs, such as folds, has its exports one level down.
    for place in (flags.checkpoint, *sorted(flags.checkpoint.glob("*/export"))):
        if manifest := checkpoints.find_manifest(place):
            return plugins.load("reprise.predict", manifest.app)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    return run_for_exit_status(lambda: _run(words))


def _run(argv: Sequence[str]) -> None:
    command = _find_command(argv) or _classify
    command(argv)


def _classify(argv: Sequence[str]) -> None:
    """Read the flags of reprise-predict for a classifier's export, and classify the images."""
    parser = argparse.ArgumentParser(
        prog="reprise-predict",
        description="Classify images with any classifier app's export, into predictions.jsonl.",
        epilog="With a V-Net's export it segments scans; add its --checkpoint to see those flags.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    add(
        "--checkpoint",
        required=True,
        type=Path,
        metavar="PATH",
        help="an export, its run, or a .slb file",
    )
    add("--out", type=Path, metavar="DIR", help="folder for the results (default: the current one)")
    add("--float", action="store_true", help="use the float file although there is one in INT8")
    add("--heat-maps", action="store_true", help="also draw where the network finds each class")
    add("--skip-bad-files", action="store_true", help="skip and count unreadable files")
    add("--version", action="version", version=f"reprise {__version__}")
    # `predict` reads these settings of the apps, for which this command has no flags.
    parser.set_defaults(classes=None, alpha=None, pixel_range=None)
    flags = parser.parse_intermixed_args(argv)
    predict(flags, flags.images, int8=not flags.float, heat_maps=flags.heat_maps)
