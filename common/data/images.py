"""Decoding an image file to upright 8-bit RGB, whatever its name says it is, and cropping it."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from common.data.order import random_box
from common.errors import UsageError

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 1 << 30
EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm"}
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below a 200-megapixel phone; ours replaces it
warnings.filterwarnings("ignore", module=r"PIL\.")  # remarks on metadata that is not used


class BadImageError(UsageError):
    def __init__(self, path: Path, cause: str) -> None:
        self.problem = f"cannot read {path}: {cause}"
        super().__init__(f"{self.problem}. Replace or remove it, or pass --skip-bad-files.")


@contextmanager
def opened(path: Path) -> Iterator[tuple[Image.Image, bytes]]:
    """Yield the parsed header and the file's bytes. Any failure in the block names the file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GB")
        content = path.read_bytes()
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                size = f"{image.width} x {image.height}"
                raise ValueError(f"{size} is over the limit of {MAX_PIXELS // 10**6} megapixels")
            yield image, content
    except UnidentifiedImageError as error:
        raise BadImageError(path, f"it is not one of {', '.join(_FORMATS)}") from error
    except Exception as error:  # decoders raise all kinds on damaged input
        raise BadImageError(path, getattr(error, "strerror", None) or str(error)) from error


def is_whole_jpeg(content: bytes) -> bool:
    """Check that a JPEG is not truncated, since other decoders would fill its rest with grey."""
    return content.endswith(b"\xff\xd9")


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 (upright) where it is absent or damaged."""
    try:
        return int(image.getexif().get(_EXIF_ORIENTATION, 1))
    except (OSError, SyntaxError, TypeError, ValueError):
        return 1


def decode(path: Path) -> Image.Image:
    with opened(path) as (image, _):
        image.load()
        turn = _UPRIGHT.get(orientation(image))
        rgb = _eight_bits(image).convert("RGB")
        return rgb if turn is None else rgb.transpose(turn)


def photo_view(
    image: Image.Image, side: int, random: np.random.Generator | None, scale: tuple[float, float]
) -> NDArray[np.uint8]:
    """A random crop, mirrored half of the time; without `random`, the central 224 of 256."""
    half, x, y = min(image.size) * 112 / 256, image.width / 2, image.height / 2
    box = (
        random_box(random, *image.size, scale)
        if random
        else (x - half, y - half, x + half, y + half)
    )
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, box))
    return pixels[:, ::-1] if random and random.random() < 0.5 else pixels


def _eight_bits(image: Image.Image) -> Image.Image:
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are not 8 or 16 bits, so their range is unknown")
    return Image.fromarray(np.rint(values / 257).astype(np.uint8))


def find_unreadable(
    paths: Sequence[Path], threads: int, done: Callable[[int], object] = lambda _: None
) -> dict[int, str]:
    """Decode every file; the problem of each bad one, by its index."""

    def problem(path: Path) -> str | None:
        try:
            decode(path)
        except BadImageError as error:
            return error.problem
        return None

    problems = {}
    chunk = 256  # bounds the pending tasks
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), chunk):
            found = pool.map(problem, paths[start : start + chunk])
            problems.update({index: text for index, text in enumerate(found, start) if text})
            done(min(chunk, len(paths) - start))
    return problems
