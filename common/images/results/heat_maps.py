"""Heat maps: where in an image a network finds its evidence.

A heat map has a logit for each patch, in rows and columns. Its grid evenly covers the part of the
image that the network sees, which is all of it unless the test transform crops.
"""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common.images.transform import Box, Transform

NO_HEAT_MAPS = (
    "this network gives no heat maps, because it has no head on patches. "
    "docs/photos.md says how to train one that has."
)
_LONGEST_SIDE = 1600  # pixels; an overlay of a larger image is shrunk to this
_SHORTEST_LONG_SIDE = 256  # pixels; that of a smaller image is enlarged to this
_STRONGEST_OPACITY = 0.55  # so that a defect stays visible under the peak
_WEAK_COLOUR = (255, 220, 0)
_STRONG_COLOUR = (230, 0, 0)
_JPEG_QUALITY = 90


def merge_classes(class_maps: NDArray[Any], logits: NDArray[Any]) -> NDArray[np.float32]:
    """Return an image's heat map, from its maps of [classes, rows, columns] and its logits.

    Each class counts as much as it is likely. So a sure answer shows its own class's map, and a
    part that only just passes as sound shows the spot that is most like a defect.
    """
    contrasts = class_maps - class_maps.mean((1, 2), keepdims=True)
    log_weights = logits - logits.max()
    merged = np.logaddexp.reduce(contrasts + log_weights[:, None, None])
    return np.asarray(merged, np.float32)


def find_peak(heat_map: NDArray[Any], transform: Transform, size: tuple[int, int]) -> list[int]:
    """Return the centre of the strongest patch as [x, y], in an image of that width and height."""
    width, height = size
    left, top, right, bottom = transform.compute_box(width, height)
    rows, columns = heat_map.shape
    centres_x = left + (np.arange(columns) + 0.5) * (right - left) / columns
    centres_y = top + (np.arange(rows) + 0.5) * (bottom - top) / rows
    row, column = np.unravel_index(heat_map.argmax(), heat_map.shape)
    # The crop of a narrow image has black bars, so a patch may lie outside the image.
    x = np.clip(centres_x[column], 0, width - 1)
    y = np.clip(centres_y[row], 0, height - 1)
    return [int(x), int(y)]


def _scale_to_strengths(heat_map: NDArray[Any]) -> NDArray[np.uint8]:
    """Return 0 for the patches up to the median, rising to 255 for the strongest."""
    excess = np.maximum(heat_map - np.median(heat_map), 0)
    if not excess.any():
        return np.zeros(heat_map.shape, np.uint8)
    return np.asarray(255 * excess / excess.max(), np.uint8)


def _paint(image: Image.Image, heat_map: NDArray[Any], box: Box) -> None:
    """Tint that box of the image: the stronger a patch, the redder and the more opaque."""
    left, top, right, bottom = (round(edge) for edge in box)
    size = (max(1, right - left), max(1, bottom - top))
    strengths = Image.fromarray(_scale_to_strengths(heat_map))
    strengths = strengths.resize(size, Image.Resampling.BILINEAR)
    colours = Image.new("RGB", size, _WEAK_COLOUR)
    colours.paste(_STRONG_COLOUR, mask=strengths)
    opacities = strengths.point(lambda strength: round(strength * _STRONGEST_OPACITY))
    image.paste(colours, (left, top), opacities)


def draw_overlay(image: Image.Image, heat_map: NDArray[Any], transform: Transform) -> Image.Image:
    """Return an upright RGB image with its heat map on top, at a size that is good to look at."""
    long_side = max(image.size)
    scale = min(max(long_side, _SHORTEST_LONG_SIDE), _LONGEST_SIDE) / long_side
    overlay = image.resize(
        (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    )
    left, top, right, bottom = transform.compute_box(*image.size)
    _paint(overlay, heat_map, (left * scale, top * scale, right * scale, bottom * scale))
    return overlay


def encode_overlay(image: Image.Image, heat_map: NDArray[Any], transform: Transform) -> bytes:
    """Return the overlay as the content of a JPEG file."""
    content = io.BytesIO()
    draw_overlay(image, heat_map, transform).save(content, "JPEG", quality=_JPEG_QUALITY)
    return content.getvalue()
