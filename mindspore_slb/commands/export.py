"""The export command."""

import itertools
from pathlib import Path

from common import checkpoints
from common.cli import command_line
from common.deploy import int8
from common.errors import UsageError, show
from common.files import write_bytes
from common.images import predicting
from common.images.splits import Split
from mindspore_slb import resolve
from mindspore_slb.config import FLOAT, QUANT_TYPES, Config
from mindspore_slb.dataloading import splits
from mindspore_slb.deploy import exporting, packing
from mindspore_slb.deploy.exporting import SUFFIXES
from mindspore_slb.deploy.integer_file import Ranges
from mindspore_slb.deploy.weight_loader import Weights
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.packed import slb_file


def export(request: Config, group: ProcessGroup) -> None:
    config, source = resolve.for_inference(request, group.info)
    resolve.require_transforms(config, source)
    is_in_export = source.is_packed and (source.path.parent / checkpoints.MANIFEST).exists()
    folder = command_line.choose_export_folder(config, source.path, source.manifest)
    if is_in_export and not config.out:
        folder = source.path.parent
    classes = predicting.name_outputs(config, source.manifest, source.outputs)
    images = _images(config, source) if config.int8 else None
    ranges = _ranges(config, source, folder, images[0] if images else None)
    exporting.export(config, source, classes, folder, ranges)
    sizes = packing.sizes(folder / f"{config.model}{slb_file.SUFFIX}")
    show(f"Exported {source.path} to {folder}, and checked it in MindSpore and onnxruntime.")
    show(f"The packed file has {exporting.describe(sizes)}.")
    if config.file_name:
        suffix = SUFFIXES[config.file_format]
        copy = Path(str(config.file_name).removesuffix(suffix) + suffix)
        _copy(folder / f"{config.model}{suffix}", copy)
        show(f"Wrote {copy}")
    if images:
        int8.add_to_export(folder, *images, QUANT_TYPES[config.quant_type].bits if ranges else None)


def _copy(file: Path, copy: Path) -> None:
    """Nothing tells whose file lies at that place, so one that differs is moved aside."""
    if copy.exists() and copy.read_bytes() != file.read_bytes():
        places = (copy.with_name(f"{copy.name}.earlier-{n}") for n in itertools.count(1))
        aside = copy.rename(next(place for place in places if not place.exists()))
        show(f"Moved the file that was there to {aside}")
    write_bytes(copy, file.read_bytes())


def _images(config: Config, source: Weights) -> tuple[Split, Split]:
    return int8.load_splits(
        config, source.path, source.manifest, source.outputs, splits.for_evaluation
    )


def _ranges(config: Config, source: Weights, folder: Path, train: Split | None) -> Ranges | None:
    """Without --int8, prefer ranges that are known to reading the run's data."""
    ranges = exporting.activation_ranges(config, source, train)
    earlier = checkpoints.find_manifest(folder)
    if not ranges and earlier and earlier.weights_sha256 == source.sha256:
        ranges = earlier.stored.get("activation_ranges")
    if ranges or config.quant_type == FLOAT:
        return ranges
    try:
        return exporting.activation_ranges(config, source, _images(config, source)[0])
    except UsageError:
        show("There is no integer file without images to calibrate on: pass --int8 --data DIR.")
        return None
