"""The export command."""

from common.cli import command_line
from common.deploy import int8
from common.errors import show
from tensorflow_epl_resnet import resolve
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import exporting, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup


def export(request: Config, group: ProcessGroup) -> None:
    config, source = resolve.for_inference(request, group.info)
    folder = command_line.choose_export_folder(
        config, weight_loader.prefix(source), source.manifest
    )
    images = (
        int8.load_splits(
            config, weight_loader.prefix(source), source.manifest, len(source.manifest.classes)
        )
        if config.int8
        else None
    )
    exporting.export(config, source, folder)
    show(f"Exported {source.folder} to {folder}, and checked it in TensorFlow and onnxruntime.")
    if images:
        int8.add_to_export(folder, *images)
