"""The export command.

`requested` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from common.cli import command_line
from common.deploy import int8
from common.errors import show
from tensorflow_epl_resnet import resolve
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import exporting, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup


def export(requested: Config, group: ProcessGroup) -> None:
    """Export a checkpoint, and with --int8 add a quantised file."""
    config, source = resolve.resolve_inference(requested, group.info)
    manifest = source.manifest
    weights_path = weight_loader.get_prefix(source)
    folder = command_line.choose_export_folder(config, weights_path, manifest)
    int8_splits = None
    if config.int8:  # loaded first, so that wrong data is refused before anything is written
        # These are two splits: the images to calibrate on, and those to score.
        int8_splits = int8.load_splits(config, weights_path, manifest, len(manifest.classes))
    exporting.export(config, source, folder)
    show(f"Exported {source.folder} to {folder}, and checked it in TensorFlow and onnxruntime.")
    if int8_splits:
        # Calibrates the INT8 file on one split of the images, and scores it on the other.
        int8.add_to_export(folder, *int8_splits)
