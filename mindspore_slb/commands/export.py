"""The export command.

The *integer file* is the export's ONNX file with 8-bit activations, which needs their ranges.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from pathlib import Path

from common import checkpoints
from common.cli import command_line
from common.deploy import int8
from common.errors import UsageError, show
from common.files import write_bytes
from common.images import predicting
from common.images.splits import Split
from mindspore_slb import resolve
from mindspore_slb.config import Config
from mindspore_slb.dataloading import splits
from mindspore_slb.deploy import exporting, packing
from mindspore_slb.deploy.records import ExportPart, Ranges
from mindspore_slb.deploy.saved_weights import SavedWeights
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.packed import slb_file


def export(request: Config, group: ProcessGroup) -> None:
    """Write an export of saved weights. With --int8, also calibrate and score its integer file."""
    config, source = resolve.resolve_inference(request, group.info)
    resolve.require_transforms(config, source)
    folder = _choose_folder(config, source)
    classes = predicting.name_outputs(config, source.manifest, source.output_count)
    train = None
    val = None
    if config.int8:
        train, val = _load_splits(config, source)
    ranges = _find_ranges(config, source, folder, train)

    exporting.export(config, source, classes, folder, ranges)
    sizes = packing.measure_sizes(folder / f"{config.model}{slb_file.SUFFIX}")
    show(f"Exported {source.path} to {folder}, and checked it in MindSpore and onnxruntime.")
    show(f"The packed file has {packing.describe_size(sizes)}.")
    if config.file_name:  # --file-name asks for a copy of one of the files
        suffix = exporting.SUFFIXES[config.file_format]
        destination = Path(str(config.file_name).removesuffix(suffix) + suffix)
        _copy_without_loss(folder / f"{config.model}{suffix}", destination)
        show(f"Wrote {destination}")
    if train is not None and val is not None:
        # Given the weights' bits, `add_to_export` scores the integer file that was written above.
        # Given None, it first makes one by quantising the float ONNX file.
        int8.add_to_export(folder, train, val, config.bits if ranges else None)


def _choose_folder(config: Config, source: SavedWeights) -> Path:
    """Return where the export goes. Without --out, an export is rewritten where it is."""
    usual_folder = command_line.choose_export_folder(config, source.path, source.manifest)
    is_in_export = source.is_packed and (source.path.parent / checkpoints.MANIFEST).exists()
    if is_in_export and not config.out:
        return source.path.parent
    return usual_folder


def _load_splits(config: Config, source: SavedWeights) -> tuple[Split, Split]:
    """Return the training split to calibrate on, and the validation split to score on."""
    return int8.load_splits(
        config, source.path, source.manifest, source.output_count, splits.load_for_evaluation
    )


def _find_ranges(
    config: Config, source: SavedWeights, folder: Path, train: Split | None
) -> Ranges | None:
    """Return the activations' ranges for the integer file, or None if there can be no such file.

    `train` is the training split to calibrate on, which only --int8 gives. Without it, the ranges
    come from the weights, or from an earlier export of the same weights in `folder`. The last
    resort is to load the images that the weights were trained on.
    """
    if config.is_float:
        return None
    ranges = exporting.find_activation_ranges(config, source, train)
    if ranges:
        return ranges
    earlier_export = checkpoints.find_manifest(folder)
    if earlier_export and earlier_export.weights_sha256 == source.sha256:
        ranges = earlier_export.read_part(ExportPart).activation_ranges
        if ranges:
            return ranges
    try:
        train, _ = _load_splits(config, source)
        return exporting.find_activation_ranges(config, source, train)
    except UsageError:
        show("There is no integer file without images to calibrate on: pass --int8 --data DIR.")
        return None


def _copy_without_loss(file: Path, destination: Path) -> None:
    """Copy a file. A different one at the destination is renamed, since it may be the user's."""
    contents = file.read_bytes()
    if destination.exists() and destination.read_bytes() != contents:
        backup = destination.rename(_find_backup_path(destination))
        show(f"Moved the file that was there to {backup}")
    write_bytes(destination, contents)


def _find_backup_path(path: Path) -> Path:
    """Return the first of NAME.earlier-1, NAME.earlier-2 and so on that does not exist."""
    number = 1
    while path.with_name(f"{path.name}.earlier-{number}").exists():
        number += 1
    return path.with_name(f"{path.name}.earlier-{number}")
