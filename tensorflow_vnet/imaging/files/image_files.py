"""Images and TIFF stacks as voxels, and masks written as PNG or TIFF.

An image is a volume of one slice. Its axes are column, row, page and channel, once its EXIF
orientation has turned it upright.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageSequence, PngImagePlugin

from common.errors import UsageError
from common.images.reading import decoding, pixels
from tensorflow_vnet.imaging.files import tiff_stacks

_PLAIN_SUFFIXES = decoding.EXTENSIONS - decoding.HEIF_EXTENSIONS
SUFFIXES = (".ome.tif", ".ome.tiff", *sorted(_PLAIN_SUFFIXES))
MASK_SUFFIXES = (".png", *tiff_stacks.SUFFIXES)
COLOUR_CHANNELS = ("red", "green", "blue")
GREY_CHANNEL = "grey"
WHITE = 255
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue, by ITU-R 601
_GREY_MODES = ("1", "L", "LA")
_LOSSY_FORMATS = ("JPEG", "MPO")
_LOSSY_TIFF_KINDS = ("jpeg", "tiff_jpeg")
_LOSSLESS_WEBP_CHUNK = b"VP8L"
_BYTE_WEIGHTS = np.array([1 << 16, 1 << 8, 1], np.int32)
_SOFTWARE = "Software"  # the PNG text that names the writer


@dataclass(frozen=True)
class ImageInfo:
    """What an image file says about its values."""

    is_colour: bool = False  # its channels are red, green and blue
    spacing: tuple[float, ...] | None = None  # in mm, which only a TIFF stack can state
    is_movie: bool = False  # its pages are points in time
    frames: int = 1  # of a time series of stacks, whose channels are repeated for each frame
    orientation: int = 1  # EXIF's, by which it has been turned


class MaskPixels(NamedTuple):
    """A mask as its file shows it. Both arrays are (column, row, page, channel)."""

    shown: NDArray[Any]  # grey levels, or red, green and blue
    indices: NDArray[Any] | None  # into its palette, if it has one
    is_lossy: bool
    info: ImageInfo


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and not path.is_dir()


def are_colours(channel_names: Sequence[str]) -> bool:
    """Return whether channels are red, green and blue, by their names or those of nnU-Net."""
    names = tuple(name.strip().lower() for name in channel_names)
    return names in (COLOUR_CHANNELS, ("r", "g", "b"), ("rgb_to_0_1",) * len(COLOUR_CHANNELS))


def are_photo_channels(channel_names: Sequence[str]) -> bool:
    """Return whether channels are an image's: red, green and blue, or grey."""
    return are_colours(channel_names) or list(channel_names) == [GREY_CHANNEL]


def pack_colours(colours: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Return red, green and blue, which are the last axis, as one number each: 0xRRGGBB."""
    return np.asarray(colours @ _BYTE_WEIGHTS, np.int32)


def to_grey(colours: NDArray[Any]) -> NDArray[np.float32]:
    """Return the luminance of an array whose last axis is red, green and blue, as one channel."""
    return np.asarray(colours @ _LUMINANCE, np.float32)[..., None]


def turn_upright(voxels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Apply an EXIF orientation to an array whose first axes are column and row."""
    if orientation in (5, 6, 7, 8):
        voxels = voxels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        voxels = voxels[::-1]
    if orientation in (3, 4, 7, 8):
        voxels = voxels[:, ::-1]
    return voxels


def stack_pages(pages: list[NDArray[Any]], orientation: int = 1) -> NDArray[Any]:
    """Join pages of (row, column[, channel]) into upright voxels."""
    voxels = np.stack([np.atleast_3d(page) for page in pages]).transpose(2, 1, 0, 3)
    return turn_upright(voxels, orientation)


def drop_alpha(values: NDArray[Any]) -> NDArray[Any]:
    """Return the grey or the colours of a page (row, column[, channel])."""
    channels = np.atleast_3d(values)
    return channels[..., : 3 if channels.shape[2] >= 3 else 1]


def _iterate_pages(image: Any) -> Any:
    """Return an animation's frames, or the image alone. A phone's MPO only adds a preview."""
    return [image] if image.format in ("MPO", "TIFF") else ImageSequence.Iterator(image)


def _show_page(page: Image.Image) -> NDArray[Any]:
    """Return an 8-bit page as a viewer shows it, in grey or in colour as it is stored."""
    if page.mode == "L":
        return np.asarray(page)
    colours = np.asarray(pixels.to_rgb(page, alpha="auto"))
    return colours[..., 0] if page.mode in _GREY_MODES else colours


def count_pages(path: Path) -> int:
    """Return the number of slices or frames in a file, or 1 if it cannot be read."""
    try:
        if tiff_stacks.is_stack(path):
            return tiff_stacks.count_pages(path)
        if path.suffix.lower() in tiff_stacks.SUFFIXES or not decoding.has_more_pages(path):
            return 1
        with decoding.open_stored(path) as stored:
            return int(getattr(stored.image, "n_frames", 1))
    except (decoding.BadImageError, OSError, ValueError):
        return 1  # reading it reports the cause


def has_more_than_a_photo(path: Path) -> bool:
    """Return whether a file is a TIFF with several slices or channels, and can be read as such."""
    try:
        return tiff_stacks.is_stack(path)
    except (OSError, ValueError):
        return False  # reading it reports the cause


def _read_stack(path: Path) -> tuple[NDArray[Any], ImageInfo]:
    stack = tiff_stacks.read(path)
    return stack.voxels, ImageInfo(stack.is_colour, stack.spacing, stack.is_movie, stack.frames)


def read(path: Path) -> tuple[NDArray[Any], ImageInfo]:
    """Return an image's voxels with all their bits, and what its file says about them."""
    if tiff_stacks.is_stack(path):
        return _read_stack(path)
    with decoding.open_stored(path) as (image, deep, orientation):
        if deep is None:
            pages = list(map(_show_page, _iterate_pages(image)))
        else:
            pages = [drop_alpha(pixels.invert_if_white_is_zero(image, deep))]
        voxels = stack_pages(pages, orientation)
    is_colour = voxels.shape[3] == len(COLOUR_CHANNELS)
    return voxels, ImageInfo(is_colour, is_movie=len(pages) > 1, orientation=orientation)


def _find_painted(rgba: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return the pixels over half as opaque as their colour gets, so that soft rims are cut."""
    alpha = rgba[..., 3]
    colours, entries = np.unique(pack_colours(rgba[..., :3]), return_inverse=True)
    entries = entries.reshape(alpha.shape)
    peaks = np.zeros(len(colours), np.uint8)
    np.maximum.at(peaks, entries, alpha)
    return np.asarray(alpha > peaks[entries] // 2)


def _show_mask_page(page: Image.Image) -> NDArray[Any]:
    """Return a mask's colours, with black where it is transparent.

    What is drawn in black alone on a transparent page is shown in white.
    """
    if page.mode == "L":
        return np.asarray(page)
    rgba = np.asarray(page.convert("RGBA"))
    colours = rgba[..., :3]
    alpha = rgba[..., 3]
    if alpha.min() == alpha.max():
        # Some programs leave the alpha at 0 under a drawing, so only a plain page is empty.
        is_empty = not alpha.any() and (colours == colours[0, 0]).all()
        return np.zeros_like(colours) if is_empty else colours
    is_painted = _find_painted(rgba)
    shown = np.zeros_like(colours)
    shown[is_painted] = colours[is_painted] if colours[is_painted].any() else WHITE
    return shown


def _is_lossy(path: Path, image: Image.Image) -> bool:
    """Return whether a file's compression has changed its values."""
    if image.format == "WEBP":  # Pillow does not say which kind it has read
        return _LOSSLESS_WEBP_CHUNK not in path.read_bytes()
    return image.format in _LOSSY_FORMATS or image.info.get("compression") in _LOSSY_TIFF_KINDS


def read_mask(path: Path) -> MaskPixels:
    """Return the pixels of a mask's file, which image_masks.py turns into labels."""
    if tiff_stacks.is_stack(path):
        voxels, info = _read_stack(path)
        return MaskPixels(voxels, indices=None, is_lossy=False, info=info)
    with decoding.open_stored(path) as (image, deep, orientation):
        indices = None
        is_lossy = image is not None and _is_lossy(path, image)
        if deep is None:
            assert image
            if image.mode == "P" and not getattr(image, "is_animated", False):
                indices = stack_pages([np.asarray(image)], orientation)
            pages = list(map(_show_mask_page, _iterate_pages(image)))
        else:
            pages = [drop_alpha(deep)]
        shown = stack_pages(pages, orientation)
    info = ImageInfo(shown.shape[3] == len(COLOUR_CHANNELS), orientation=orientation)
    return MaskPixels(shown, indices, is_lossy, info)


def _encode_png(values: NDArray[Any], colours: Mapping[int, str], writer: str) -> bytes:
    """Return a PNG of values (row, column). With `colours`, they index a palette of those."""
    image = Image.fromarray(np.ascontiguousarray(values))
    if colours and values.dtype == np.uint8:
        palette = np.zeros((WHITE + 1, 3), np.uint8)
        for value, colour in colours.items():
            palette[value] = ImageColor.getrgb(colour)
        image.putpalette(palette.tobytes())
    text = PngImagePlugin.PngInfo()
    text.add_text(_SOFTWARE, writer)
    content = io.BytesIO()
    image.save(content, "png", pnginfo=text)
    return content.getvalue()


def encode_mask(
    name: str, values: NDArray[Any], info: ImageInfo, colours: Mapping[int, str], writer: str
) -> bytes:
    """Return a PNG or a TIFF, as `name` says, of a mask (column, row, page[, frame]).

    `colours` has the colour that shows each value, if any, and `writer` is noted in the file.
    """
    if name.lower().endswith(tiff_stacks.SUFFIXES):
        return tiff_stacks.encode(values, info.spacing, writer, is_movie=info.is_movie)
    if values[0, 0].size > 1:
        raise UsageError(f"{name}: a PNG holds one slice. Save a stack as .tif.")
    return _encode_png(values.reshape(values.shape[:2]).T, colours, writer)


def read_writer(path: Path) -> str:
    """Return the name of the program that wrote a PNG or a TIFF, without decoding it."""
    if path.suffix.lower() in tiff_stacks.SUFFIXES:
        return tiff_stacks.read_writer(path)
    with Image.open(path, formats=["PNG"]) as image:
        return str(image.info.get(_SOFTWARE, ""))
