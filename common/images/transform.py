"""From an upright image to a network's input: the test transform, and random crops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Box = tuple[float, float, float, float]  # left, top, right, bottom
WHOLE = "whole"
_BILINEAR = Image.Resampling.BILINEAR
_CROP_ATTEMPTS = 100


@dataclass(frozen=True)
class Transform:
    """The test transform: how an image is resized and cropped to `size` pixels, and normalised.

    `crop` names the method. `resize_then_crop` makes `resize_side` as long as `resize_to`, and cuts
    out the centre. `rounded_box` resamples that same part in one step, and `centre_box` a central
    square without rounding. `fit` resizes the largest central square to `resize_to`, and then to
    `size`. `whole` does not crop. docs/deployment.md has the details.
    """

    size: int
    crop: str
    resize_to: float
    mean: list[float]
    std: list[float]
    resize_side: str = "shorter"
    interpolation: str = "bilinear, antialiased as in Pillow"
    rectangle: list[int] | None = None  # the input's height and width, where it is no square

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the network's input."""
        height, width = self.rectangle or (self.size, self.size)
        return height, width

    @property
    def filter(self) -> str:
        """The name of the resampling filter, such as bilinear."""
        return self.interpolation.partition(",")[0]

    def to_whole_image(self, rectangle: list[int] | None = None) -> "Transform":
        """Return this transform without its crop: the whole image is resized to the input."""
        return replace(self, crop=WHOLE, resize_to=self.size, rectangle=rectangle)

    def compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Return an image's width and height once `resize_side` is `resize_to` long."""
        if self.crop == WHOLE:
            return self.shape[1], self.shape[0]
        side = height if self.resize_side == "height" else min(width, height)
        target = int(self.resize_to)
        return max(1, width * target // side), max(1, height * target // side)

    def compute_box(self, width: int, height: int) -> Box:
        """Return the part of an image of that size that the network sees, in its pixels.

        This is exact for the crops `whole`, `centre_box` and `rounded_box`, which resample that
        box.
        """
        if self.crop == WHOLE:
            return 0, 0, width, height
        if self.crop == "centre_box":
            half = min(width, height) * self.size / self.resize_to / 2
            x = width / 2
            y = height / 2
            return x - half, y - half, x + half, y + half

        def find_span(side: int, resized: int) -> tuple[float, float]:
            """Centre the crop on whole pixels of the resized side, and map its ends back."""
            start = round((resized - self.size) / 2)
            return start * side / resized, (start + self.size) * side / resized

        resized_width, resized_height = self.compute_resized_size(width, height)
        left, right = find_span(width, resized_width)
        top, bottom = find_span(height, resized_height)
        return left, top, right, bottom

    def crop_resized(self, resized: NDArray[np.uint8], shift: float = 0.0) -> NDArray[np.uint8]:
        """Crop resized pixels. `shift`, from -1 to 1, moves the crop across the side margins."""
        if self.crop == WHOLE:
            return resized
        missing = self.size - resized.shape[1]
        if missing > 0:  # a narrow portrait gets black bars
            resized = np.pad(resized, [(0, 0), (missing // 2, missing - missing // 2), (0, 0)])
        top = round((resized.shape[0] - self.size) / 2)
        left = round((resized.shape[1] - self.size) / 2 * (1 + shift))
        return resized[top : top + self.size, left : left + self.size]

    def view(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return the pixels that the network sees, before normalisation."""
        square = (self.size, self.size)
        resampling = Image.Resampling[self.filter.upper()]
        if self.crop == "resize_then_crop":
            return self.crop_resized(
                np.asarray(image.resize(self.compute_resized_size(*image.size), resampling))
            )
        if self.crop == "fit":
            fitted = ImageOps.fit(image, (int(self.resize_to),) * 2, resampling)
            return np.asarray(fitted.resize(square, resampling))
        height, width = self.shape
        return np.asarray(image.resize((width, height), resampling, self.compute_box(*image.size)))


def to_pixel_scale(values: Sequence[float], scale: float = 1 / 255) -> list[float]:
    """Return a mean or a deviation for pixels from 0 to 255, given one for scaled pixels."""
    return [value / scale for value in values]


def draw_crop_box(
    random: np.random.Generator,
    width: int,
    height: int,
    scale: tuple[float, float],
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    *,
    is_whole: bool = False,
) -> tuple[int, int, int, int]:
    """Draw a random resized crop's box: left, top, right, bottom.

    `scale` bounds its share of the image's area, and `ratio` its width over its height. `is_whole`
    says that the test transform takes the whole image; the `ratio` is then relative to the image's
    own.
    """
    # With a least share of 1, the only possible crop is the whole image.
    if is_whole and scale[0] == 1:
        return 0, 0, width, height
    base_aspect = width / height if is_whole else 1
    narrowest = ratio[0] * base_aspect
    widest = ratio[1] * base_aspect
    for _ in range(_CROP_ATTEMPTS):
        area = width * height * random.uniform(*scale)
        aspect = math.exp(random.uniform(math.log(narrowest), math.log(widest)))
        crop_width = round(math.sqrt(area * aspect))
        crop_height = round(math.sqrt(area / aspect))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            break
    else:  # a panorama or a strip: the largest window of an allowed shape
        crop_width = min(width, math.ceil(height * widest))
        crop_height = min(height, math.ceil(width / narrowest))
    left = int(random.integers(width - crop_width + 1))
    top = int(random.integers(height - crop_height + 1))
    return left, top, left + crop_width, top + crop_height


def draw_random_view(
    image: Image.Image, side: int, random: np.random.Generator, config: Any
) -> NDArray[np.uint8]:
    """Return a random resized crop, which with --flip is mirrored half of the time."""
    box = draw_crop_box(random, *image.size, config.crop_scale, is_whole=config.whole_picture)
    view = np.asarray(image.resize((side, side), _BILINEAR, box))
    return view[:, ::-1] if random.random() < 0.5 and config.flip else view
