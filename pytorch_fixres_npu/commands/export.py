"""The export command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from common.cli import command_line
from common.deploy import int8
from common.errors import UsageError, show
from common.images import predicting
from pytorch_fixres_npu import resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.deploy import exporting
from pytorch_fixres_npu.deploy.outputs import HEAD_SCOPES
from pytorch_fixres_npu.engine.scores import SingleLabelMeter


def export(request: Config) -> None:
    """Export the weights that the flags name and, with --int8, add a quantised network."""
    config, source = resolve.resolve_inference(request, warn=print)
    if config.int8 and config.multi_label:
        raise UsageError("--int8 is for networks that give each image one label. Leave it out.")
    folder = command_line.choose_export_folder(config, source.path, source.manifest)
    classes = predicting.name_outputs(config, source.manifest, source.class_count)
    int8_splits = None
    if config.int8:  # first, so that unusable data is refused before anything is written
        # These are two splits: the images to calibrate on, and those to score.
        int8_splits = int8.load_splits(config, source.path, source.manifest, source.class_count)
    exporting.export(config, source, classes, folder)
    show(f"Exported {source.path} to {folder}, and checked it in onnxruntime and PyTorch.")
    if int8_splits:
        # Only the backbone is quantised. Any classifiers on top of it (the heads) stay in float, as
        # does `confidence`, which turns the logits into probabilities and flags unknown images.
        float_scopes = HEAD_SCOPES if source.has_heads or source.confidence else ()
        int8.add_to_export(
            folder, *int8_splits, float_scopes=float_scopes, make_meter=SingleLabelMeter
        )
