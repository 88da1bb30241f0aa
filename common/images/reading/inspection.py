"""Finding files that read without an error, and yet not as their owner would expect.

*Deep* files have more than 8 bits per value. A `Reading` says how pixels become 8-bit RGB, and its
`pixel_range` has the values of black and white in deep files.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from common import watchdog
from common.errors import UsageError
from common.images.reading import decoding, pixels
from common.images.reading.contents import ImageFile
from common.images.reading.pixels import Reading

_SAMPLED_FILES = 64
_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")  # which has 8 bits and one page
_MISFIT = 3  # how many times too narrow or too wide files may be for a stored range
# A few dark images say little, so they must be far darker than a whole set.
_FEW_IMAGES = 16
_MISFIT_OF_FEW = 50


class _Values(NamedTuple):
    """What was found in the files that have more than 8 bits."""

    low: float
    high: float
    are_floats: bool
    files: int


def describe_more_pages(files: Sequence[ImageFile]) -> list[str]:
    """Return a warning if there are files of several pages."""
    if not files:
        return []
    return [
        f"files such as {files[0]} have several pages or frames ({len(files)} in all), and only "
        "the first page is used. To use another, save it as a file of its own."
    ]


@watchdog.suspend_timeout()
def find_more_pages(files: Iterable[ImageFile]) -> list[ImageFile]:
    """Return those of the files that have more than one page or frame."""
    with_more_pages = []
    for file in files:
        with suppress(decoding.BadImageError):  # it is reported where it is decoded
            if not str(file).lower().endswith(_JPEG) and decoding.has_more_pages(file):
                with_more_pages.append(file)
    return with_more_pages


def sample_deep_files(names: Sequence[str], locate: Callable[[str], ImageFile]) -> list[ImageFile]:
    """Return a few of the files that could have more than 8 bits, spread over all of them.

    `locate` returns the file that a name stands for.
    """
    names = [name for name in names if not name.lower().endswith(_JPEG)]
    step = max(1, math.ceil(len(names) / _SAMPLED_FILES))
    return [locate(name) for name in names[::step]]


@watchdog.suspend_timeout()
def _measure(files: Iterable[ImageFile]) -> _Values | None:
    """Return the range of values in the files that have more than 8 bits, or None if none has."""
    extremes = []
    are_floats = False
    for file in files:
        with suppress(decoding.BadImageError), decoding.open_stored(file) as (image, deep, _):
            # `deep` has the stored values where Pillow's 8-bit image would lose them.
            if deep is not None and deep.itemsize > 1:
                extremes.append(pixels.find_extremes(pixels.invert_if_white_is_zero(image, deep)))
                are_floats |= deep.dtype.kind == "f"
    if not extremes:
        return None
    return _Values(float(np.min(extremes)), float(np.max(extremes)), are_floats, len(extremes))


def _suits(values: _Values, pixel_range: tuple[float, float] | None) -> bool:
    """Whether the values are neither far darker nor far wider than the range (black, white).

    Without a range, the answer is False.
    """
    if not pixel_range:
        return False
    black, white = pixel_range
    misfit = _MISFIT if values.files >= _FEW_IMAGES else _MISFIT_OF_FEW
    is_too_dark = values.high - black < (white - black) / misfit
    is_too_wide = max(values.high - black, white - values.low) > _MISFIT * (white - black)
    return not (is_too_dark or is_too_wide)


def fit_range(reading: Reading, files: Iterable[ImageFile]) -> Reading:
    """Return `reading` with a pixel range that suits these files, for a training.

    The range that it has is kept if the files' values fit it, or if no file has more than 8 bits.
    Otherwise a range is chosen from the values.
    """
    values = _measure(files)
    if values is None or _suits(values, reading.pixel_range):
        # A new training never keeps the rules of early releases, which `is_literal` marks.
        return replace(reading, is_literal=False)
    return Reading(
        reading.alpha, pixels.choose_range(values.low, values.high, are_floats=values.are_floats)
    )


def check_range(reading: Reading, files: Iterable[ImageFile]) -> None:
    """Refuse files whose values are far from the range that the weights have trained on."""
    # `is_literal` marks the weights of early releases, which did not check the range.
    if reading.is_literal or not reading.pixel_range:
        return
    values = _measure(files)
    if values is None or _suits(values, reading.pixel_range):
        return
    black, white = reading.pixel_range
    low, high = pixels.choose_range(values.low, values.high, are_floats=values.are_floats)
    raise UsageError(
        f"these images have values from {values.low:g} to {values.high:g}, and the network trained "
        f"on a range of {black:g} to {white:g}. If they have another bit depth, pass --pixel-range "
        f"{low:g},{high:g}. If not, pass --pixel-range {black:g},{white:g}."
    )
