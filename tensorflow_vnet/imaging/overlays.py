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
from tensorflow_vnet.imaging import colours, grey_scale
from tensorflow_vnet.imaging.files.volumes import Volume, find_slice_axis
from tensorflow_vnet.imaging.label_map import Box, LabelMap

_SIDE = 320  # of each slice's image, in pixels
_FLAT_SIDE = 640  # of the image of a scan that has one slice
_FLAT_PERCENTILES = (0.5, 99.5)  # of its values, which span the scale
_DOT_SIDE = 3  # in pixels
_DOTTED_WIDTH = 2  # in pixels; a solid outline has 1
_MARGINS_PER_SCAN = 10  # the scan's longest side over the margin around the foreground
_JPEG_QUALITY = 88


def _resize(plane: NDArray[Any], spacing: Any, side: int, method: Image.Resampling) -> NDArray[Any]:
    """Give a plane its true proportions and that longer `side`, with its second axis upwards."""
    extent_mm = np.multiply(plane.shape, spacing)
    size = np.maximum(np.rint(extent_mm / extent_mm.max() * side), 1).astype(int)
    upright = Image.fromarray(plane.T[::-1].astype(np.float32))
    return np.asarray(upright.resize(tuple(size), method))


def _fit_into_square(plane: NDArray[Any], spacing: Any, method: Image.Resampling) -> NDArray[Any]:
    """Resize a plane, and centre it in a square."""
    resized = _resize(plane, spacing, _SIDE, method)
    margins = [((_SIDE - side) // 2, (_SIDE - side + 1) // 2) for side in resized.shape]
    return np.pad(resized, margins)


def _find_view(foreground: NDArray[np.bool_], spacing: Any) -> Box:
    """Return the foreground's box with a margin, so that small structures fill more of an image.

    Without any foreground the box is empty, which as an index selects the whole scan.
    """
    boxes = ndimage.find_objects(foreground.view(np.uint8))
    if not boxes:
        return ()
    margin_mm = max(foreground.shape * spacing) / _MARGINS_PER_SCAN
    margins = np.ceil(margin_mm / spacing).astype(int)
    return tuple(
        slice(max(0, span.start - margin), span.stop + margin)
        for span, margin in zip(boxes[0], margins, strict=True)
    )


def _choose_slice(foreground: NDArray[np.bool_], axis: int) -> int:
    """Return the slice along an axis with the most foreground, or else the middle one."""
    areas = foreground.sum(tuple({0, 1, 2} - {axis}))
    return int(areas.argmax()) if areas.any() else len(areas) // 2


def _list_labels(plane: LabelMap) -> list[int]:
    """Return the foreground labels that occur in a plane."""
    labels: list[int] = (np.flatnonzero(plane.count_voxels_by_label()[1:]) + 1).tolist()
    return labels


def _draw_outlines(image: NDArray[np.uint8], plane: LabelMap, *, dotted: bool) -> list[int]:
    """Draw the outline of each label of a plane onto an RGB image, and return those labels."""
    labels = _list_labels(plane)
    for label in labels:
        inside = plane.is_inside(label)
        width = _DOTTED_WIDTH if dotted else 1
        outline = inside & ~ndimage.binary_erosion(inside, iterations=width)
        if dotted:
            chessboard = (np.indices(outline.shape) // _DOT_SIDE).sum(0) % 2 == 0
            outline &= chessboard
        image[outline] = colours.choose_rgb(label)
    return labels


def _draw_single_slice(
    scan: Volume, solid: LabelMap, dotted: LabelMap | None
) -> tuple[NDArray[np.uint8], list[int]]:
    """Return the whole of a scan of one slice, in colour if it has any, and the labels drawn."""
    axis = find_slice_axis(scan.shape, scan.spacing)
    assert axis is not None
    spacing = np.delete(scan.spacing, axis)
    is_colour = scan.image_info and scan.image_info.is_colour
    channels = np.moveaxis(scan.voxels.squeeze(axis), 2, 0)[: 3 if is_colour else 1]
    resized = [_resize(one, spacing, _FLAT_SIDE, Image.Resampling.BILINEAR) for one in channels]
    values = np.nan_to_num(np.dstack(resized), posinf=0, neginf=0)
    low, high = np.percentile(values, _FLAT_PERCENTILES)
    image = np.zeros((*values.shape[:2], 3), np.uint8)
    image[:] = 255 * ((values - low) / ((high - low) or 1)).clip(0, 1)

    drawn_labels = []
    for mask in filter(None, (solid, dotted)):
        codes = _resize(mask.codes.squeeze(axis), spacing, _FLAT_SIDE, Image.Resampling.NEAREST)
        plane = LabelMap(codes.astype(np.intp), mask.table)
        drawn_labels += _draw_outlines(image, plane, dotted=mask is dotted)
    return image, drawn_labels


def _draw_three_slices(
    scan: Volume, solid: LabelMap, dotted: LabelMap | None
) -> tuple[NDArray[np.uint8], list[int]]:
    """Return the slice with the most foreground in each direction, and the labels drawn."""
    masks = [solid, dotted] if dotted else [solid]
    foreground = solid.is_foreground()
    if dotted and not foreground.any():
        foreground = dotted.is_foreground()
    view = _find_view(foreground, scan.spacing)

    images = []
    drawn_labels = []
    for axis in range(3):
        index = _choose_slice(foreground[view], axis)
        spacing = np.delete(scan.spacing, axis)
        planes = [
            LabelMap(np.moveaxis(mask.codes[view], axis, 0)[index], mask.table) for mask in masks
        ]
        structures = [plane.is_inside(label) for plane in planes for label in _list_labels(plane)]
        # Only the scan's first channel is shown.
        values = np.moveaxis(scan.voxels[view], axis, 0)[index, ..., 0]
        grey = grey_scale.to_grey_levels(values, structures)
        grey = _fit_into_square(grey, spacing, Image.Resampling.BILINEAR)
        image = np.repeat(grey.astype(np.uint8)[..., None], 3, axis=2)
        for mask, plane in zip(masks, planes, strict=True):
            codes = _fit_into_square(plane.codes, spacing, Image.Resampling.NEAREST)
            resized = LabelMap(codes.astype(np.intp), mask.table)
            drawn_labels += _draw_outlines(image, resized, dotted=mask is dotted)
        images.append(image)
    return np.hstack(images), drawn_labels


def render_overlay(
    scan: Volume, names: Sequence[str], solid: LabelMap, dotted: LabelMap | None = None
) -> str:
    """Return HTML with a legend and a scan's only slice, or else three of its slices.

    One mask is outlined with solid lines, and another, if it is given, with dots.
    """
    if 1 in scan.shape:
        image, drawn_labels = _draw_single_slice(scan, solid, dotted)
        description = "the image with its outlines"
    else:
        image, drawn_labels = _draw_three_slices(scan, solid, dotted)
        description = "a sagittal, a coronal and an axial slice"
    content = io.BytesIO()
    Image.fromarray(image).save(content, "jpeg", quality=_JPEG_QUALITY, subsampling=0)
    legend = [
        f'<span style="color:{colours.choose_css(label)}">\u25a0</span> {escape(names[label])}'
        for label in dict.fromkeys(drawn_labels)
    ]
    image_tag = report.embed_image(content, "jpeg", f'alt="{description}"')
    return f"{image_tag}<figcaption>{' '.join(legend)}</figcaption>"
