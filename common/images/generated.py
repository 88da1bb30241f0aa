"""Generated images: the demo's sample of shapes, and the self-test's noise."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SELF_TEST_SIDE = 32
_SHAPES = ("cross", "disc", "ring", "triangle")


def write_sample(
    root: Path, train: int = 192, val: int = 50, size: tuple[int, int] = (56, 48)
) -> None:
    """JPEG files of four shapes in random colours and places; counts are per class."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for shape in _SHAPES:
            (root / split / shape).mkdir(parents=True)
            for number in range(count):
                path = root / split / shape / f"{shape}_{number:03}.jpg"
                _draw(shape, size, random).save(path, quality=90)


def _draw(shape: str, size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    noise = random.normal(random.uniform(20, 100, 3), 12, (size[1], size[0], 3))
    image = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
    pen, colour = ImageDraw.Draw(image), tuple(random.integers(140, 256, 3).tolist())
    x, y = (side * random.uniform(0.42, 0.58) for side in size)
    radius, turn = min(size) * random.uniform(0.24, 0.36), random.uniform(0, math.tau)

    def corners(count: int) -> list[tuple[float, float]]:
        angles = [turn + math.tau * corner / count for corner in range(count)]
        return [(x + radius * math.cos(a), y + radius * math.sin(a)) for a in angles]

    if shape == "triangle":
        pen.polygon(corners(3), colour)
    elif shape == "cross":
        for start in (0, 1):
            pen.line(corners(4)[start::2], colour, round(radius / 3))
    else:
        pen.circle((x, y), radius, colour if shape == "disc" else None, colour, round(radius / 3))
    return image


def write_self_test_images(root: Path, count: int, *, are_alike: bool) -> None:
    """`count` training pictures in four classes. Mirroring one leaves it as it is."""
    suffix = ".png" if are_alike else ".jpg"  # JPEG tests DALI's decoder, but breaks the symmetry
    for split, first, size in (("train", 0, count), ("val", count, 12)):
        for number in range(size):
            seed = first if are_alike else first + number
            noise = np.random.default_rng(seed).integers(256, size=(8, 4, 3))
            half = Image.fromarray(noise.astype(np.uint8)).resize(
                (SELF_TEST_SIDE // 2, SELF_TEST_SIDE)
            )
            path = root / split / f"class_{number % 4}" / f"{number}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            whole = np.hstack([np.asarray(half), np.asarray(half)[:, ::-1]])
            Image.fromarray(whole).save(path, quality=100, subsampling=0)
