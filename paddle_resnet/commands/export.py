"""The export command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from common.cli import command_line
from common.deploy import int8
from common.errors import UsageError, show
from common.images import predicting
from paddle_resnet import resolve
from paddle_resnet.config import Config
from paddle_resnet.deploy import exporting


def export(request: Config) -> None:
    """Export the named weights. With --int8, also add a file that is quantised after training."""
    config, source = resolve.resolve_export(request, warn=print)
    # Quantisation-aware training (--qat) gives the export an INT8 file of its own.
    if config.int8 and config.qat:
        raise UsageError(f"{source.path} was trained with --qat, so it needs no --int8.")
    folder = config.inference_dir
    if not folder:
        folder = command_line.choose_export_folder(config, source.path, source.manifest)
    classes = predicting.name_outputs(config, source.manifest, source.output_count)
    int8_splits = None
    if config.int8:  # loaded first, so that missing images are refused before anything is written
        # These are two splits: the images to calibrate on, and those to score.
        int8_splits = int8.load_splits(config, source.path, source.manifest, source.output_count)

    exporting.export(config, source, classes, folder)
    show(f"Exported {source.path} to {folder}, and checked it in Paddle and onnxruntime.")
    if int8_splits:
        # Calibrates the INT8 file on one split of the images, and scores it on the other.
        int8.add_to_export(folder, *int8_splits)
