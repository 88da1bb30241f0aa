"""From the pixels of a mask that is stored as an image to its labels' values.

Such a mask holds the values themselves, or 0 and 255, or palette indices, or colours. A colour is
written as in #ff0000. Compression and resizing blur a mask's borders: that is undone for a white
structure on black, and any other blurred mask is refused.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from tensorflow_vnet.imaging.files import image_files, volumes
from tensorflow_vnet.imaging.files.image_files import WHITE, MaskPixels
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume
from tensorflow_vnet.imaging.labels import Labels

BLACK_COLOUR = "#000000"
WHITE_COLOUR = "#ffffff"
FOREGROUND_LEVELS = (1, WHITE, 65535)  # that show the only structure of a mask
_GREY_TO_COLOUR = 0x010101
_MAX_LOSSY_TINT = 24  # between the channels of a grey pixel, after compression
_MIN_BLURRED_WHITE = 160  # the brightest pixel of a blurred mask
_MIN_BLURRED_LEVELS = 3  # between black and white
_MAX_THIN_LABELS = 16  # more values than this, none of which fills an area, are no labels
_MAX_BLURRED_FLAT_SHARE = 0.25  # of the pixels between black and white: those in even areas
_MIN_SLOPE_SHARE = 0.5  # of those pixels: the ones between a darker and a brighter neighbour
_MAX_SPECK_PIXELS = 3  # on average
_MAX_NEARLY_BLACK = 32
_MIN_NEARLY_WHITE = 223
_EVEN_AREA_SIDE = 5
_MAX_EVEN_RANGE = 24
_MAX_EVEN_PIXELS = 8
_MAX_NAMED_COLOURS = 5
_SAVE_AS_PNG = "Save it as a PNG with one value or colour for each label"


class Content(NamedTuple):
    """A mask's distinct entries, and the entry of each pixel. The lists have one item for each."""

    entries: NDArray[Any]  # column, row, page
    counts: list[int]
    colours: list[str]
    levels: list[int] | None  # the grey levels, unless the mask has colours
    indices: list[int] | None  # into its palette, if it has one
    was_blurred: bool


def _measure_local_range(values: NDArray[Any], side: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the least and the greatest value in the square around each pixel of each page."""
    size = (side, side, 1)
    return ndimage.minimum_filter(values, size), ndimage.maximum_filter(values, size)


def _are_specks(pixels: NDArray[np.bool_]) -> bool:
    """Return whether these pixels form no areas and no lines."""
    _, piece_count = ndimage.label(pixels, np.ones((3, 3, 3)))
    return bool(pixels.sum() < _MAX_SPECK_PIXELS * piece_count)


def _is_blurred(levels: NDArray[Any]) -> bool:
    """Return whether a lossless mask's grey levels come from resizing or earlier compression.

    Labels fill areas, or are few. Blurred borders have many levels, which lie on slopes. Light
    compression leaves only specks of nearly black and nearly white.
    """
    brightest = levels.max()
    if not _MAX_NEARLY_BLACK < brightest <= WHITE:
        return False
    is_between = (levels > 0) & (levels < brightest)
    between = np.unique(levels[is_between])
    has_nearly_white = (between >= _MIN_NEARLY_WHITE).any()
    if len(between) < _MIN_BLURRED_LEVELS and not has_nearly_white:
        is_black_and_white = brightest == WHITE and (between <= _MAX_NEARLY_BLACK).all()
        return bool(is_black_and_white and len(between) and _are_specks(is_between))
    least, greatest = (bound[is_between] for bound in _measure_local_range(levels, 3))
    if np.mean(least == greatest) > _MAX_BLURRED_FLAT_SHARE:
        return False
    has_greys = ((between > _MAX_NEARLY_BLACK) & (between < _MIN_NEARLY_WHITE)).any()
    has_only_specks = has_nearly_white and not has_greys
    has_many_levels = brightest >= _MIN_BLURRED_WHITE and len(between) > _MAX_THIN_LABELS
    is_on_slope = (least < levels[is_between]) & (levels[is_between] < greatest)
    return bool(has_only_specks or has_many_levels or is_on_slope.mean() > _MIN_SLOPE_SHARE)


def _sharpen(path: Path, levels: NDArray[Any]) -> NDArray[np.uint8]:
    """Return a blurred mask as 0 and 255, or refuse one that was not white on black."""
    if 0 < levels.max() < _MIN_BLURRED_WHITE:
        cause = f"compression or resizing has mixed up its values of up to {levels.max()}"
        raise BadFileError(path, f"{cause}. {_SAVE_AS_PNG}")
    least, greatest = _measure_local_range(levels, _EVEN_AREA_SIDE)
    is_grey = (least > _MAX_NEARLY_BLACK) & (greatest < _MIN_NEARLY_WHITE)
    if np.count_nonzero(is_grey & (greatest - least < _MAX_EVEN_RANGE)) > _MAX_EVEN_PIXELS:
        cause = "its borders are blurred, and it has greys beside black and white"
        raise BadFileError(path, f"{cause}. {_SAVE_AS_PNG}")
    return np.where(levels > WHITE // 2, WHITE, 0).astype(np.uint8)


def _extract_grey_levels(path: Path, mask: MaskPixels) -> NDArray[Any] | None:
    """Return a mask's grey levels, or None if it has colours."""
    shown = mask.shown
    if shown.shape[3] == 1:
        levels = shown[..., 0]
    elif not mask.info.is_colour:
        raise BadFileError(path, f"a mask is grey or RGB, and this has {shown.shape[3]} channels")
    else:
        red, green, blue = np.moveaxis(shown, 3, 0).astype(np.int32)
        tint = max(np.abs(red - green).max(), np.abs(blue - green).max())
        max_tint = _MAX_LOSSY_TINT if mask.is_lossy else 0
        if tint > max_tint:
            return None
        levels = green
    if levels.dtype.kind == "f" and not (np.rint(levels) == levels).all():
        raise BadFileError(path, "its values are not all whole numbers")
    return np.asarray(levels, np.int32)


def _pack_colours(path: Path, mask: MaskPixels) -> NDArray[Any]:
    """Return each pixel's colour as one number, and refuse colours that have been blurred."""
    if mask.shown.dtype != np.uint8:
        raise BadFileError(path, f"its colours have more than 8 bits. {_SAVE_AS_PNG}")
    packed = image_files.pack_colours(mask.shown)
    least, greatest = _measure_local_range(packed, 3)
    thin_count = len(np.unique(packed)) - len(np.unique(packed[least == greatest]))
    has_shades = thin_count > _MAX_THIN_LABELS or _is_blurred(mask.shown.max(axis=3))
    if mask.is_lossy or (mask.indices is None and has_shades):
        cause = "its colours are blurred at their borders, as by JPEG or by resizing"
        raise BadFileError(path, f"{cause}. {_SAVE_AS_PNG}")
    return packed


def _analyse(path: Path, mask: MaskPixels, declared: Collection[int]) -> Content:
    """Return what a mask holds. Grey levels that are all `declared` are never taken for blur."""
    levels = _extract_grey_levels(path, mask)
    indices = mask.indices
    was_blurred = False
    if levels is None:
        shown = _pack_colours(path, mask)
    else:
        was_blurred = mask.is_lossy or (
            not np.isin(levels, list(declared)).all() and _is_blurred(levels)
        )
        shown = _sharpen(path, levels) if was_blurred else levels
        indices = None if was_blurred else indices

    keys = shown if indices is None else indices[..., 0]
    distinct, first_pixels, entries, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    numbers = shown.ravel()[first_pixels].tolist()
    if len(set(numbers)) < len(numbers):  # a palette that repeats a colour shows nothing
        levels = keys
        numbers = distinct.tolist()
    factor = 1 if levels is None else _GREY_TO_COLOUR
    return Content(
        entries=entries.reshape(keys.shape),
        counts=counts.tolist(),
        colours=[f"#{number * factor:06x}" for number in numbers],
        levels=None if levels is None else numbers,
        indices=None if indices is None else distinct.tolist(),
        was_blurred=was_blurred,
    )


def _read_pixels(path: Path) -> MaskPixels:
    with volumes.report_unreadable(path):
        return image_files.read_mask(path)


def inspect(path: Path) -> Content:
    """Return the grey levels, the colours and the indices that a mask holds, without its pixels."""
    return _analyse(path, _read_pixels(path), declared=())._replace(entries=np.zeros(0))


def _choose_values(path: Path, content: Content, labels: Labels) -> list[int]:
    """Return the value that each of a mask's entries stands for.

    The caller refuses those that no label declares.
    """
    value_by_colour = {colour: value for value, colour in labels.colours}
    if value_by_colour.keys() >= set(content.colours):
        return [value_by_colour[colour] for colour in content.colours]
    declared = labels.list_declared_values()
    if content.levels is not None:
        foreground = set(content.levels) - {0}
        if foreground <= set(declared):
            return content.levels
        is_binary = len(foreground) == 1 and foreground <= set(FOREGROUND_LEVELS)
        if is_binary and len(labels) == 2 and not labels.synonyms.merges_values:
            return [labels.values[1] if level else 0 for level in content.levels]
    # Where colours stand for the labels, an index of another colour is not one of them.
    goes_by_colour = not value_by_colour.keys() <= {BLACK_COLOUR, WHITE_COLOUR}
    values = content.levels if goes_by_colour else content.indices or content.levels
    if values is None:
        unknown = [colour for colour in content.colours if colour not in value_by_colour]
        listed = ", ".join(unknown[:_MAX_NAMED_COLOURS])
        raise BadFileError(path, f"it has the colours {listed}, which stand for no label")
    return values


def read(path: Path, labels: Labels) -> Volume:
    """Return a mask with its labels' values as its voxels."""
    mask = _read_pixels(path)
    declared = labels.list_declared_values()
    content = _analyse(path, mask, declared)
    values = np.array(_choose_values(path, content, labels), np.float32)
    volume = volumes.create_from_image(path, values[content.entries][..., None], mask.info)
    return replace(volume, mended={"blurred": 1} if content.was_blurred else {})
