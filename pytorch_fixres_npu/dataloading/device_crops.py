"""Cutting and resizing a batch's crops on the GPU, with a few operations for the whole batch.

Resizing is linear along each axis. So each crop is copied into a frame of a common size, and then
multiplied by a matrix for its columns and by one for its rows. The filters are the host's.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]

_CHANNELS = 3
_FILTER_RADIUS = {"bilinear": 1, "bicubic": 2}
_FRAME_STEP = 16  # a frame's sides are multiples of this, as tensor cores need
_SHARED_FRAME_SIDE = 512  # crops up to this side share a frame; larger ones are grouped by size
_MOST_FRAME_VALUES = 2**28  # in one group of crops, which bounds the memory


class Images(NamedTuple):
    """Images of any sizes on a device. Each is its three colour planes, one after another."""

    pixels: Tensor  # uint8, end to end, and then as many zeros as a frame may be wide
    starts: Integers  # in `pixels`
    shapes: Integers  # [images, 2]: the height and the width

    def take(self, items: Integers) -> "Images":
        return Images(self.pixels, self.starts[items], self.shapes[items])


def join(images: Sequence[Tensor]) -> Images:
    """Put images of 3 x height x width end to end, on their device."""
    shapes = np.array([image.shape[1:] for image in images], np.int64)
    sizes = _CHANNELS * shapes.prod(axis=1)
    margin = images[0].new_zeros(_round_to_frame(shapes[:, 1].max()))
    pixels = torch.cat([*(image.reshape(-1) for image in images), margin])
    return Images(pixels, np.cumsum(sizes) - sizes, shapes)


def _round_to_frame(side: int) -> int:
    return _FRAME_STEP * math.ceil(side / _FRAME_STEP)


def _apply_filter(distances: Tensor, interpolation: str) -> Tensor:
    """Return the weight of a pixel at each distance: a triangle, or Keys's cubic with a = -0.5."""
    if interpolation == "bilinear":
        return (1 - distances).clamp(min=0)
    near = (1.5 * distances - 2.5) * distances**2 + 1
    far = -0.5 * (distances - 1) * (distances - 2) ** 2
    return torch.where(distances < 1, near, far) * (distances < 2)


def _build_resizing(lengths: Tensor, frame: int, size: int, interpolation: str) -> Tensor:
    """Return [crops, size, frame], which resizes the first `lengths` values of a frame's axis."""
    device = lengths.device
    lengths = lengths[:, None, None]
    scales = lengths / size
    # In shrinking, the filter is stretched over all the pixels that it replaces: antialiasing.
    stretches = scales.clamp(min=1)
    centres = scales * torch.arange(0.5, size, device=device)[:, None]
    reach = math.ceil(_FILTER_RADIUS[interpolation] * max(frame / size, 1))
    taps = centres.long() + torch.arange(-reach, reach + 1, device=device)
    weights = _apply_filter((taps + 0.5 - centres).abs() / stretches, interpolation)
    weights *= (taps >= 0) & (taps < lengths)
    weights /= weights.sum(2, keepdim=True)
    # Half precision holds a pixel to a tenth of a level, and only a GPU is quick in it.
    dtype = torch.float16 if lengths.is_cuda else torch.float32
    matrices = torch.zeros(len(lengths), size, frame, dtype=dtype, device=device)
    return matrices.scatter_add_(2, taps.clamp(0, frame - 1), weights.to(dtype))


def _copy_to_frames(images: Images, boxes: Integers) -> tuple[Tensor, Tensor, Tensor]:
    """Return the crops as [crops, 3, rows, columns], and the height and the width of each.

    What a frame holds beyond its crop is arbitrary.
    """
    lefts, tops, rights, bottoms = boxes.T
    heights = bottoms - tops
    widths = rights - lefts
    frame_height = _round_to_frame(heights.max())
    frame_width = _round_to_frame(widths.max())
    row_steps = images.shapes[:, 1]
    plane_steps = images.shapes.prod(axis=1)
    corners = images.starts + tops * row_steps + lefts

    device = images.pixels.device
    # One table makes one copy to the device. Each of its rows then broadcasts over a crop.
    table = torch.from_numpy(np.stack([corners, plane_steps, row_steps, heights, widths]))
    corner, plane_step, row_step, height, width = table.to(device)[:, :, None, None]
    planes = torch.arange(_CHANNELS, device=device)[:, None]
    rows = torch.arange(frame_height, device=device).minimum(height - 1)
    row_starts = corner + planes * plane_step + rows * row_step
    # This view has a row for each place at which one could start. It copies nothing.
    possible_rows = images.pixels.unfold(0, frame_width, 1)
    return possible_rows[row_starts], height.flatten(), width.flatten()


def _crop_group(
    images: Images, boxes: Integers, shape: tuple[int, int], interpolation: str
) -> Tensor:
    """Cut and resize crops of similar sizes. The arguments and the result are those of `crop`."""
    frames, heights, widths = _copy_to_frames(images, boxes)
    count, _, frame_height, frame_width = frames.shape
    height, width = shape
    for_rows = _build_resizing(heights, frame_height, height, interpolation)
    for_columns = _build_resizing(widths, frame_width, width, interpolation)
    narrowed = frames.flatten(1, 2).to(for_columns.dtype) @ for_columns.mT
    # The host also keeps a cubic's overshoot within the range between its two passes.
    narrowed = narrowed.clamp_(0, 255).view(count, _CHANNELS, frame_height, width)
    resized = for_rows[:, None] @ narrowed
    return resized.round_().clamp_(0, 255).permute(0, 2, 3, 1).to(torch.uint8)


def _group_by_size(boxes: Integers) -> Iterator[Integers]:
    """Yield the crops' positions in groups, so that one large crop does not enlarge all frames."""
    extents = boxes[:, 2:] - boxes[:, :2]
    doublings = np.ceil(np.log2(extents.max(axis=1) / _SHARED_FRAME_SIDE)).clip(min=0)
    for doubling in np.unique(doublings):
        members = np.flatnonzero(doublings == doubling)
        frame_values = _CHANNELS * extents[members].max(axis=0).prod()
        group_size = max(1, _MOST_FRAME_VALUES // frame_values)
        for start in range(0, len(members), group_size):
            yield members[start : start + group_size]


def crop(images: Images, boxes: Integers, shape: tuple[int, int], interpolation: str) -> Tensor:
    """Cut a box out of each image and resize it. Returns uint8, N x height x width x 3.

    `boxes` has the left, top, right and bottom of each. `shape` is the height and the width.
    """
    crops = images.pixels.new_empty((len(boxes), *shape, _CHANNELS))
    for members in _group_by_size(boxes):
        positions = torch.from_numpy(members).to(crops.device)
        crops[positions] = _crop_group(images.take(members), boxes[members], shape, interpolation)
    return crops
