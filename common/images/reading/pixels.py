"""From the values that an image file stores to 8-bit RGB: deep pixels and transparency.

Deep values have more than 8 bits: they are 16-bit or 32-bit integers, or floats.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common.images.reading import isolation
from common.manifests import Manifest

# TIFF tags.
_BITS_PER_SAMPLE = 258
_PHOTOMETRIC = 262  # 0 means that white is zero
_PNG_BIT_DEPTH = 24  # its place in the file
_USUAL_WHITES_OF_FLOATS = (1, 255, 65535)
_USUAL_WHITES_OF_INTEGERS = (255, 1023, 4095, 16383, 65535)
_NEARLY_BLACK = 2**14  # 16-bit values that stay below this use a quarter of their range
_OPAQUE = 250  # the least alpha that counts as opaque
_MIN_OPAQUE_SHARE = 0.1
_ONE_COLOUR_SPREAD = 32  # of each channel's values, in a drawing of one colour


@dataclass(frozen=True)
class Reading:
    """How stored pixel values become 8-bit RGB: the settings --alpha and --pixel-range."""

    alpha: str = "auto"
    pixel_range: tuple[float, float] | None = None
    is_literal: bool = False  # for early releases: deep values are neither checked nor inverted

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Reading":
        values = stored["pixel_range"]
        return cls(
            stored["alpha"], (values[0], values[1]) if values else None, stored["is_literal"]
        )

    def range_flag(self) -> str:
        """Return the pixel range as a command-line flag, or "" if there is none."""
        return "--pixel-range {:g},{:g}".format(*self.pixel_range) if self.pixel_range else ""


@dataclass(frozen=True)
class ReadingPart:
    """The key that a classifier adds to a manifest."""

    reading: Reading | None = None


def get_stored_reading(manifest: Manifest | None) -> Reading:
    """Return how the weights' images were read. Weights from elsewhere have no such entry."""
    if manifest is None:
        return Reading()
    return manifest.read_part(ReadingPart).reading or Reading()


def has_deep_colours(image: Any, content: bytes) -> bool:
    """Return whether the file has 16 bits for each colour, of which Pillow keeps the upper 8."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return False
    if image.format == "PNG":
        return content[_PNG_BIT_DEPTH] == 16
    return bool(image.format == "TIFF" and image.tag_v2[_BITS_PER_SAMPLE][0] == 16)


def read_deep_values(image: Image.Image, content: bytes) -> NDArray[Any] | None:
    """Return the stored values, if they have more than 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)
    if image.format != "PNG" or not has_deep_colours(image, content):
        return None
    import imagecodecs

    return np.asarray(imagecodecs.png_decode(content))


def invert_if_white_is_zero(image: Any, values: NDArray[Any]) -> NDArray[Any]:
    """Invert a deep TIFF in which 0 is white. Pillow does that only for 8 bits."""
    if image is None or image.format != "TIFF" or image.tag_v2.get(_PHOTOMETRIC) != 0:
        return values
    white = 1 if values.dtype.kind == "f" else 2 ** image.tag_v2[_BITS_PER_SAMPLE][0] - 1
    return np.asarray(white - values)


def find_extremes(values: NDArray[Any]) -> tuple[float, float]:
    """Return the darkest and the brightest value that is more than a dead or a hot pixel.

    A value counts only if a whole block of 2 x 2 pixels reaches it.
    """
    channels = np.atleast_3d(values)
    colour_count = 3 if channels.shape[2] > 2 else 1  # a further channel is alpha
    colours = np.nan_to_num(channels[..., :colour_count], posinf=0, neginf=0)
    if min(colours.shape[:2]) < 2:
        return float(colours.min()), float(colours.max())
    # Four shifted views give the four pixels of every 2 x 2 block.
    corners = [colours[1:, 1:], colours[1:, :-1], colours[:-1, 1:], colours[:-1, :-1]]
    low = np.maximum.reduce(corners).min()
    high = np.minimum.reduce(corners).max()
    return float(min(low, high)), float(max(low, high))


def choose_range(low: float, high: float, *, are_floats: bool) -> tuple[float, float]:
    """Return the values of black and white for files whose values span `low` to `high`.

    That is the smallest usual range that holds them, such as 0 to 4095. If there is none, or if
    they would fill less than an eighth of it, it is their own range with 5% more on each side.
    """
    whites = _USUAL_WHITES_OF_FLOATS if are_floats else _USUAL_WHITES_OF_INTEGERS
    white = next((white for white in whites if high <= white), 0)
    keeps_contrast = high - low >= white / 8 or high == low
    if low >= 0 and white and keeps_contrast:
        return 0.0, float(white)
    # Files of a single value get a margin of 1.
    margin = (high - low) / 20 or 1
    return float(f"{low - margin:.6g}"), float(f"{high + margin:.6g}")


def read_tiff(content: bytes) -> tuple[NDArray[Any], int]:
    """Return the first page and its orientation, for the forms that Pillow cannot read whole."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        isolation.check_size((page.imagewidth, page.imagelength))
        # tifffile decodes a JPEG-compressed YCbCr page to RGB.
        is_jpeg = page.photometric.name == "YCBCR" and page.compression.name == "JPEG"
        is_plain = page.photometric.name in ("MINISBLACK", "RGB") or is_jpeg
        if not is_plain or page.samplesperpixel > 4 or page.imagedepth > 1:
            kind = f"{page.samplesperpixel} channels in {page.photometric.name}"
            raise ValueError(f"it is a TIFF of {kind}, and neither grey nor RGB")
        # The axis "S" is the channels, which some files store first.
        values = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray()
        return values, int(page.tags.valueof("Orientation", 1))


def count_tiff_pages(content: bytes) -> int:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        return len(file.pages)


def to_eight_bits(values: NDArray[Any], pixel_range: tuple[float, float] | None) -> Image.Image:
    """Return an 8-bit image, in which `pixel_range` (black, white) is scaled to 0 to 255.

    Without a range, 0 to 65535 is assumed, and floats or values outside that are refused.
    """
    if values.dtype == np.uint8:
        return Image.fromarray(values)
    is_float = values.dtype.kind == "f"
    if not pixel_range and (is_float or values.min() < 0 or values.max() > 65535):
        raise ValueError(
            f"it is a TIFF of {'floats' if is_float else 'signed or 32-bit numbers'}, from "
            f"{np.nanmin(values):g} to {np.nanmax(values):g}, and needs --pixel-range BLACK,WHITE"
        )
    low, high = pixel_range or (0, 65535)
    scaled = (values.astype(np.float32) - low) / ((high - low) / 255)
    if values.ndim == 3 and values.shape[2] in (2, 4):  # alpha has a range of its own
        scaled[..., -1] = values[..., -1] * (255 / max(high, values[..., -1].max()))
    return Image.fromarray(np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8))


def scale_deep_values(values: NDArray[Any], reading: Reading) -> Image.Image:
    """Return deep values as an 8-bit image, scaled by the pixel range of `reading`.

    Without a range, integers that use so little of 16 bits as to look black are refused.
    """
    are_deep_integers = values.dtype.kind in "ui" and values.itemsize > 1
    if are_deep_integers and not reading.pixel_range and not reading.is_literal:
        low, high = find_extremes(values)
        if 0 < high < _NEARLY_BLACK:
            black, white = choose_range(low, high, are_floats=False)
            raise ValueError(
                f"it has 16 bits but reaches only {high:g}, so it would be read as nearly black. "
                f"Give its range, as in --pixel-range {black:g},{white:g}"
            )
    return to_eight_bits(values, reading.pixel_range)


def _is_transparency(rgba: Image.Image) -> bool:
    """Return whether the fourth channel is transparency, and not unused or, say, infrared.

    It is if enough of the visible pixels are opaque, or if they all have about one colour, as in a
    drawing with soft strokes. A channel that is all zero is unused.
    """
    values = np.asarray(rgba)
    visible = values[values[..., 3] > 0]
    if not len(visible):
        return False
    is_partly_opaque = (visible[:, 3] >= _OPAQUE).mean() >= _MIN_OPAQUE_SHARE
    return bool(is_partly_opaque or np.ptp(visible[:, :3], axis=0).max() <= _ONE_COLOUR_SPREAD)


@isolation.apply_our_settings()
def to_rgb(image: Image.Image, alpha: str) -> Image.Image:
    """Put a transparent image on white, as a viewer shows it, unless `alpha` is drop.

    The result is RGB. `alpha` is the setting --alpha: "white", "drop", or "auto", which drops only
    a fourth channel that does not look like transparency.
    """
    if alpha == "drop" or not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image.convert("RGBA")
    opacity = rgba.getchannel("A")
    is_opaque = opacity.getextrema()[0] == 255
    if is_opaque or (alpha == "auto" and not _is_transparency(rgba)):
        return rgba.convert("RGB")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(rgba, mask=opacity)
    is_all_white = np.asarray(shown).min() == 255
    if is_all_white and np.ptp(np.asarray(opacity)) > 0:
        shown.paste("black", mask=opacity)  # white strokes would vanish
    return shown
