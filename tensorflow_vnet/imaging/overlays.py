"""Slices of a scan with its masks' outlines, for a page that needs no network."""

import io
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from common.run import report
from tensorflow_vnet.imaging.files.volumes import Volume
from tensorflow_vnet.imaging.label_map import Box, LabelMap

_COLOURS = ("#ffd400", "#00e5ff", "#ff5cf0", "#6cff5c", "#ff8a3d", "#9aa7ff", "#ff4d4d", "#4d8bff")
_SIDE = 320  # pixels


def _square(plane: NDArray[Any], spacing: Any, smooth: bool = False) -> NDArray[Any]:
    """Fit a plane into a square in its true proportions, with its second axis upwards."""
    extent = np.multiply(plane.shape, spacing)
    size = np.maximum(np.rint(extent / extent.max() * _SIDE), 1).astype(int)
    way = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
    fitted = np.asarray(Image.fromarray(plane.T[::-1].astype(np.float32)).resize(tuple(size), way))
    return np.pad(fitted, [((_SIDE - side) // 2, (_SIDE - side + 1) // 2) for side in size[::-1]])


def _grey(plane: NDArray[Any]) -> NDArray[Any]:
    """The window leaves out the air or the zeros around a body."""
    values = np.nan_to_num(plane, posinf=0, neginf=0)
    body = values[values >= values.mean()]
    low, high = np.percentile(body, (10, 99)) if len(body) else (0, 1)
    low = max(values.min(), low - (high - low) / 3)
    return np.asarray(255 * ((values - low) / ((high - low) or 1)).clip(0, 1))


def _surroundings(foreground: NDArray[np.bool_], spacing: Any) -> Box:
    """The foreground's box with a margin, so that small structures fill more of the picture."""
    for box in ndimage.find_objects(foreground.view(np.uint8)):
        margins = np.ceil(max(foreground.shape * spacing) / 10 / spacing).astype(int)
        pairs = zip(box, margins, strict=True)
        return tuple(slice(max(0, side.start - more), side.stop + more) for side, more in pairs)
    return ()


def render_overlay(
    scan: Volume, names: Sequence[str], solid: LabelMap, dotted: LabelMap | None = None
) -> str:
    """Return HTML with a legend and, in each direction, the slice with the most foreground."""
    masks, pictures, colours = [solid, dotted] if dotted else [solid], [], {}
    foreground = solid.foreground()
    foreground = dotted.foreground() if dotted and not foreground.any() else foreground
    near = _surroundings(foreground, scan.spacing)
    foreground = foreground[near]
    dots = (np.indices((_SIDE, _SIDE)) // 3).sum(0) % 2 == 0
    for axis in range(3):
        sizes, spacing = foreground.sum(tuple({0, 1, 2} - {axis})), np.delete(scan.spacing, axis)
        place: Any = (
            *[slice(None)] * axis,
            int(sizes.argmax()) if sizes.any() else len(sizes) // 2,
        )
        grey = _square(_grey(scan.voxels[near][place][..., 0]), spacing, smooth=True)
        picture = np.repeat(grey.astype(np.uint8)[..., None], 3, axis=2)
        for mask, pattern in zip(masks, (True, dots), strict=False):
            plane = LabelMap(_square(mask.codes[near][place], spacing).astype(np.intp), mask.table)
            for label in (np.flatnonzero(plane.sizes()[1:]) + 1).tolist():
                colour = colours[names[label]] = _COLOURS[(label - 1) % len(_COLOURS)]
                inside = plane.inside(label)
                outline = inside & ~ndimage.binary_erosion(
                    inside, iterations=2 if mask is dotted else 1
                )
                picture[outline & pattern] = tuple(bytes.fromhex(colour[1:]))
        pictures.append(picture)
    content = io.BytesIO()
    Image.fromarray(np.hstack(pictures)).save(content, "jpeg", quality=88, subsampling=0)
    legend = [
        f'<span style="color:{c}">\u25a0</span> {escape(name)}' for name, c in colours.items()
    ]
    picture_tag = report.embed_image(
        content, "jpeg", 'alt="a sagittal, a coronal and an axial slice"'
    )
    return f"{picture_tag}<figcaption>{' '.join(legend)}</figcaption>"
