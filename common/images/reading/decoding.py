"""Decoding an image file to upright 8-bit RGB, whatever its name says it is."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from common.errors import UsageError
from common.images.reading import isolation, pixels
from common.images.reading.contents import ImageFile
from common.images.reading.pixels import Reading

MAX_FILE_BYTES = 1 << 30
HEIF_EXTENSIONS = frozenset({".avif", ".heic", ".heif", ".hif"})
EXTENSIONS = HEIF_EXTENSIONS | frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm"}
)
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_FORMATS = (*_PILLOW_FORMATS, "HEIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_START = b"\xff\xd8\xff"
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


class BadImageError(UsageError):
    def __init__(self, path: ImageFile, cause: str) -> None:
        self.cause = cause
        self.problem = f"cannot read {path}: {cause}"
        super().__init__(f"{self.problem}. Replace or remove it, or pass --skip-bad-files.")


class Stored(NamedTuple):
    """An image as its file holds it."""

    image: Image.Image | None  # None for a TIFF that only tifffile reads
    deep: NDArray[Any] | None  # the values, where `image` lacks some of their bits
    read_orientation: int


def _read(path: ImageFile) -> bytes:
    """Return a file's bytes, unless it is over the limit."""
    if isinstance(path, Path):
        with path.open("rb", buffering=0) as file:  # opening it has fetched its status
            if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES:
                return file.read()
    elif path.size <= MAX_FILE_BYTES:
        return path.read_bytes()
    raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GB")


@contextmanager
def _open_content(path: ImageFile) -> Iterator[bytes]:
    """Yield a file's bytes. Any failure in the block names the file."""
    try:
        with isolation.apply_our_settings():
            yield _read(path)
    except UnidentifiedImageError as error:
        raise BadImageError(path, f"it is not one of {', '.join(_FORMATS)}") from error
    except Image.DecompressionBombError as error:
        cause = f"it is over the limit of {isolation.MAX_PIXELS // 10**6} megapixels"
        raise BadImageError(path, cause) from error
    except Exception as error:  # decoders raise all kinds on damaged input
        raise BadImageError(path, getattr(error, "strerror", None) or str(error)) from error


@contextmanager
def read_content(path: ImageFile) -> Iterator[tuple[bytes, Image.Image | None]]:
    """Yield a file's bytes and, for a JPEG, its header. Any failure in the block names the file."""
    with _open_content(path) as content:
        header = _open(content) if content.startswith(_JPEG_START) else None
        yield content, header


def turn_upright(image: Image.Image, exif_orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[exif_orientation]) if exif_orientation in _UPRIGHT else image


def _open_heif(content: bytes) -> Image.Image:
    """Open a HEIF image without registering the plug-in, which would change a host's Pillow."""
    import pillow_heif  # only the classifiers install it

    try:
        image: Image.Image = pillow_heif.HeifImageFile(io.BytesIO(content))
    except SyntaxError as error:  # Pillow's sign for a file of another format
        raise UnidentifiedImageError from error
    return image


def _open(content: bytes) -> Image.Image:
    """Read an image's header, and refuse one with too many pixels. Nothing is decoded yet."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        if content[4:8] != b"ftyp":  # with which every HEIF file begins
            raise
        image = _open_heif(content)
    isolation.check_size(image.size)
    return image


def read_jpeg(path: ImageFile) -> tuple[Image.Image, bytes] | None:
    """Return the header and the bytes of a whole JPEG, for a faster decoder; else None."""
    with _open_content(path) as content:
        if not (content.startswith(b"\xff\xd8") and is_whole_jpeg(content)):
            return None
        image = _open(content)
        return (image, content) if image.format == "JPEG" else None


@contextmanager
def open_stored(
    path: ImageFile, side: int | None = None, *, all_bits: bool = True
) -> Iterator[Stored]:
    """Yield a file's first page. Any failure in the block names the file.

    A JPEG may come smaller than it is, but no smaller than `side`. Without `all_bits`, colours of
    16 bits come as Pillow reads them, cut to 8.

    The result has the Pillow image, the array of values if they have more than 8 bits, and the EXIF
    orientation.
    """
    with _open_content(path) as content:
        try:
            image: Any = _open(content)
        except UnidentifiedImageError:
            if not content.startswith(_TIFF_STARTS):
                raise
            yield Stored(None, *pixels.read_tiff(content))
            return
        loses_bits = pixels.has_deep_colours(image, content)
        if all_bits and loses_bits and image.format == "TIFF":
            yield Stored(None, *pixels.read_tiff(content))
            return
        if side:
            image.draft(None, (side, side))
        image.load()
        wants_deep_values = all_bits or not loses_bits
        deep = pixels.read_deep_values(image, content) if wants_deep_values else None
        yield Stored(image, deep, read_orientation(image))


def is_whole_jpeg(content: bytes) -> bool:
    """Check that a JPEG is not truncated, since other decoders would fill its rest with grey."""
    # These two bytes are JPEG's end-of-image marker.
    return content.endswith(b"\xff\xd9")


@isolation.apply_our_settings()
def read_orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 (upright) where it is absent or damaged."""
    try:
        return int(image.getexif().get(_EXIF_ORIENTATION, 1))
    except (OSError, SyntaxError, TypeError, ValueError):
        return 1


def has_more_pages(path: ImageFile) -> bool:
    """Return whether a file is a stack or an animation. A phone's MPO only adds a preview."""
    with _open_content(path) as content:
        if content.startswith(_TIFF_STARTS):
            return pixels.count_tiff_pages(content) > 1
        image = _open(content)
        return image.format != "MPO" and bool(getattr(image, "is_animated", False))


def decode(path: ImageFile, reading: Reading = Reading(), side: int | None = None) -> Image.Image:
    """Return a file's image as upright 8-bit RGB. With `side`, neither of its sides is longer."""
    # `is_literal` marks the weights of early releases, which took 16-bit colours as Pillow cuts
    # them to 8 bits, unless a range was set.
    all_bits = reading.pixel_range is not None or not reading.is_literal
    with open_stored(path, side, all_bits=all_bits) as (image, deep, orientation):
        # `deep` has the stored values of a file of more than 8 bits.
        if deep is not None:
            if not reading.is_literal:
                deep = pixels.invert_if_white_is_zero(image, deep)
            image = pixels.scale_deep_values(deep, reading)
        assert image
        rgb = pixels.to_rgb(image, reading.alpha)
        if side and max(rgb.size) > side:
            rgb = rgb.resize((min(rgb.width, side), min(rgb.height, side)), Image.Resampling.BOX)
        rgb.info.clear()  # it has the orientation, by which the image would be turned once more
        return turn_upright(rgb, orientation)


def find_unreadable(
    paths: Sequence[ImageFile],
    threads: int,
    report_done: Callable[[int], object] = lambda _: None,
    reading: Reading = Reading(),
) -> dict[int, str]:
    """Decode every file, and return the problem of each bad one by its position.

    `report_done` is told of each number of files that has been finished.
    """

    def find_problem(path: ImageFile) -> str | None:
        try:
            decode(path, reading)
        except BadImageError as error:
            return error.problem
        return None

    problems = {}
    chunk = 256  # bounds the pending tasks
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), chunk):
            results = pool.map(find_problem, paths[start : start + chunk])
            problems.update({index: text for index, text in enumerate(results, start) if text})
            report_done(min(chunk, len(paths) - start))
    return problems
