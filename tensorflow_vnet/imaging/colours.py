"""Each label's colour, which is the same on the pages and in every file that can store one."""

import colorsys
import math

from PIL import ImageColor

_PALETTE = ("#ffd400", "#00e5ff", "#ff5cf0", "#6cff5c", "#ff8a3d", "#9aa7ff", "#ff4d4d", "#4d8bff")
# Steps of this share of the colour wheel never repeat a hue, and keep successive ones far apart.
_GOLDEN_ANGLE = (3 - math.sqrt(5)) / 2
_SATURATIONS_AND_VALUES = ((1.0, 0.8), (0.35, 1.0), (0.6, 0.7))  # unlike those of the palette


def choose_rgb(label: int) -> tuple[int, ...]:
    """Return red, green and blue, from 0 to 255, for the foreground label with this index."""
    if label <= len(_PALETTE):
        return ImageColor.getrgb(_PALETTE[label - 1])
    hue = label * _GOLDEN_ANGLE % 1
    saturation, value = _SATURATIONS_AND_VALUES[label % len(_SATURATIONS_AND_VALUES)]
    return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(hue, saturation, value))


def choose_css(label: int) -> str:
    """Return a label's colour as in a style sheet, such as #ffd400."""
    return f"#{bytes(choose_rgb(label)).hex()}"
