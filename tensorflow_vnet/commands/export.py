"""The export command.

`whole_labels` are the labels of which a prediction keeps only the largest connected component.
"""

import io
import tarfile
from pathlib import Path

from common import checkpoints
from common.cli import command_line
from common.errors import UsageError, show
from common.files import write_bytes
from tensorflow_vnet import APP, resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import exporting


def _remove_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Return an archive's entry without the user and the group that own its file."""
    return member.replace(uid=0, gid=0, uname="", gname="")


def _compress(folder: Path, archive: Path) -> None:
    """Pack the export's own files into a .tar.gz that does not name the user."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name in (checkpoints.MANIFEST, *checkpoints.verify(folder, APP).manifest.files):
            tar.add(folder / name, f"{folder.name}/{name}", filter=_remove_owner)
    write_bytes(archive, content.getvalue())


def export(request: Config, folder: Path | None = None) -> None:
    """Export the weights of --checkpoint to `folder`, or by default to where the flags say.

    `request` holds only the flags and the recipe. The weights supply the other settings.
    """
    config, source = resolve.resolve_export(request, print)
    folder = folder or command_line.choose_export_folder(
        config, source.folder / checkpoints.MANIFEST, source.manifest
    )
    archive = folder.with_name(f"{folder.name}.tar.gz")
    if config.compress and archive.exists():
        raise UsageError(f"{archive} exists. Remove it, or export somewhere else.")
    exporting.export(config, source, source.choose_whole_labels(config), folder)
    show(f"Exported {source.folder} to {folder}, and checked it by loading it again.")
    if config.compress:
        _compress(folder, archive)
        show(f"Wrote {archive}")
