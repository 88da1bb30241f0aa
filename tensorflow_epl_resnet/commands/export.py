"""The export command."""

from common.cli import command_line
from common.errors import show
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import exporting, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup


def export(config: Config, group: ProcessGroup) -> None:
    config, source = weight_loader.load(config, group.info)
    folder = command_line.export_folder(config, weight_loader.prefix(source), source.manifest)
    exporting.export(config, source, folder)
    show(f"Exported {source.folder} to {folder}, and checked it by loading it again.")
