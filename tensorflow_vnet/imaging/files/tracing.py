"""Tracing outlines that have exactly the centres of a slice's pixels inside them."""

import contourpy
import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files.polygons import Floats


def _drop_straight_points(points: Floats) -> Floats:
    """Return the corners of a closed line whose last point repeats its first."""
    outgoing = np.diff(points, axis=0)
    incoming = np.roll(outgoing, 1, axis=0)
    turns = incoming[:, 0] * outgoing[:, 1] != incoming[:, 1] * outgoing[:, 0]
    return np.asarray(points[:-1][turns])


def trace_outlines(pixels: NDArray[np.bool_]) -> list[Floats]:
    """Return a polygon around each part of an image and each hole, with indices as its corners.

    The polygons run midway between the pixels inside and those outside, by marching squares. So no
    pixel's centre is near a line, and no polygon touches itself or another, also where pixels meet
    only at a corner. A hole lies strictly inside its part, and an island inside its hole.
    """
    padded = np.pad(pixels, 1)  # which closes the lines at the image's border
    generator = contourpy.contour_generator(z=padded.T, line_type=contourpy.LineType.Separate)
    return [_drop_straight_points(np.asarray(line)) - 1 for line in generator.lines(0.5)]
