"""The overlays that predict --heat-maps writes: each image with its heat map on top."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from common import editable_files
from common.images.results import heat_maps
from common.images.splits import Split
from common.images.transform import Transform

_FOLDER = "heat-maps"
_SUFFIX = ".jpg"  # it follows the image's own, so that a.png and a.jpg get an overlay each


def find_folder(out: Path | None) -> Path:
    return (out or Path()) / _FOLDER


def drop_overlays(files: Sequence[Path], out: Path | None) -> list[Path]:
    """Return the files without the overlays that an earlier predict has written into `out`."""
    folder = find_folder(out)
    if not folder.is_dir():
        return list(files)
    in_folder = [file for file in files if file.resolve().is_relative_to(folder.resolve())]
    # Only files that are still as predict wrote them count as overlays.
    overlays = set(in_folder) - set(editable_files.find_edited(in_folder))
    return [file for file in files if file not in overlays]


class OverlayFiles:
    """The overlays of some images, in the subfolders that the images have below their common one.

    Making it refuses a place that is not writable or has an edited file, before any image is read.
    """

    def __init__(self, out: Path | None, images: Split) -> None:
        """Choose a path under `out` for each image's overlay, and check that it may be written."""
        self._images = images
        sources = [Path(os.path.abspath(images.path(item))) for item in range(len(images))]
        common_folder = os.path.commonpath({source.parent for source in sources})
        folder = find_folder(out)
        self._paths = [
            folder / f"{source.relative_to(common_folder)}{_SUFFIX}" for source in sources
        ]
        editable_files.check(self._paths)

    def write(self, item: int, heat_map: NDArray[Any], transform: Transform) -> dict[str, Any]:
        """Write the overlay of the image at position `item`, and return keys for its prediction.

        They are the [x, y] of the heat map's peak, and the overlay's path. If the user has edited
        the file at that path, the overlay gets another name beside it.
        """
        image = self._images.image(item)
        content = heat_maps.encode_overlay(image, heat_map, transform)
        path = editable_files.write_or_divert(self._paths[item], content)
        return {"peak": heat_maps.find_peak(heat_map, transform, image.size), "overlay": str(path)}
