"""Generated images: the demo's sample of shapes, and the self-test's noise."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SELF_TEST_SIDE = 32
_SHAPES = ("cross", "disc", "ring", "triangle")
_SELF_TEST_CLASSES = 4
_SELF_TEST_VAL_IMAGES = 12


def write_sample(
    root: Path, train: int = 192, val: int = 50, size: tuple[int, int] = (56, 48)
) -> None:
    """Write JPEG files of four shapes in random colours and places, a class for each shape.

    `train` and `val` are the numbers of images of each class, and `size` is width and height.
    """
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for shape in _SHAPES:
            (root / split / shape).mkdir(parents=True)
            for number in range(count):
                path = root / split / shape / f"{shape}_{number:03}.jpg"
                _draw(shape, size, random).save(path, quality=90)


def _draw(shape: str, size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    """Return a bright shape near the middle of a dark, noisy background."""
    width, height = size
    background_colour = random.uniform(20, 100, 3)
    background = random.normal(background_colour, 12, (height, width, 3))
    image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    colour = tuple(random.integers(140, 256, 3).tolist())
    x = width * random.uniform(0.42, 0.58)
    y = height * random.uniform(0.42, 0.58)
    radius = min(size) * random.uniform(0.24, 0.36)
    rotation = random.uniform(0, math.tau)
    line_width = round(radius / 3)

    def place_corners(count: int) -> list[tuple[float, float]]:
        angles = [rotation + math.tau * corner / count for corner in range(count)]
        return [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle in angles]

    pen = ImageDraw.Draw(image)
    if shape == "triangle":
        pen.polygon(place_corners(3), colour)
    elif shape == "cross":
        corners = place_corners(4)
        pen.line([corners[0], corners[2]], colour, line_width)
        pen.line([corners[1], corners[3]], colour, line_width)
    else:
        fill = colour if shape == "disc" else None
        pen.circle((x, y), radius, fill, outline=colour, width=line_width)
    return image


def write_self_test_images(root: Path, count: int, *, are_alike: bool) -> None:
    """Write `count` training images of noise, and a few to validate on.

    With `are_alike`, all images of a split are the same, and differ only in their labels.
    """
    suffix = ".png" if are_alike else ".jpg"  # JPEG tests DALI's decoder, but breaks the symmetry
    for split, first_seed, size in (("train", 0, count), ("val", count, _SELF_TEST_VAL_IMAGES)):
        for number in range(size):
            seed = first_seed if are_alike else first_seed + number
            path = root / split / f"class_{number % _SELF_TEST_CLASSES}" / f"{number}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            _draw_symmetric_noise(seed).save(path, quality=100, subsampling=0)


def _draw_symmetric_noise(seed: int) -> Image.Image:
    """Return an image that mirroring leaves as it is, so that random flips change nothing."""
    # Coarse noise of [rows, columns, RGB] is enlarged to fill half of the image.
    noise = np.random.default_rng(seed).integers(256, size=(8, 4, 3)).astype(np.uint8)
    left_half = np.asarray(Image.fromarray(noise).resize((SELF_TEST_SIDE // 2, SELF_TEST_SIDE)))
    return Image.fromarray(np.hstack([left_half, left_half[:, ::-1]]))
