"""The export command."""

from common.cli import command_line
from common.data import classification
from common.errors import show
from paddle_resnet.config import Config
from paddle_resnet.deploy import exporting, weight_loader


def export(config: Config) -> None:
    source = weight_loader.require(config, print)
    config = weight_loader.as_trained(config, source)
    folder = config.inference_dir or command_line.export_folder(
        config, source.path, source.manifest
    )
    classes = classification.names_or_numbers(config, source.manifest, source.outputs)
    exporting.export(config, source, classes, folder)
    show(f"Exported {source.path} to {folder}, and checked it in Paddle and onnxruntime.")
