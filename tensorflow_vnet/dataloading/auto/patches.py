"""Training batches of patches, read from the cache. Each is a function of seed and position.

A mask holds a *code* for each voxel: a row of the mask's `table`, which has a column for each
label, the background first, and says whether the voxel is inside that label, outside it, or
unknown.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import SimpleITK
from numpy.typing import NDArray
from PIL import Image

from common import machine
from common.data.threads import map_ahead
from tensorflow_vnet.config import FLAT_AXIS, Config
from tensorflow_vnet.dataloading.auto import augmentation, flat_augmentation, prepared_cases
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.dataloading.cases import Batch

_FOREGROUND_PROBABILITY = 2 / 3  # that a patch is placed near a label
_FLAT_FOREGROUND_PROBABILITY = 0.5  # a flat network's loss needs patches without the label too
_MAX_THREADS = 8
# These set apart the random numbers that come from one seed.
_ORDER_STREAM = 0
_PATCH_STREAM = 1
_PILLOW_FILTERS = {
    SimpleITK.sitkLinear: Image.Resampling.BILINEAR,
    SimpleITK.sitkNearestNeighbor: Image.Resampling.NEAREST,
}


def _draw_centre(
    config: Config, shape: Any, points: NDArray[Any], random: np.random.Generator
) -> NDArray[np.float64]:
    """Draw a patch's centre in a scan of `shape`: near a voxel of a label, or anywhere.

    Each row of `points` has a label and one of its voxels. All labels are equally likely, whatever
    their sizes. The patch stays inside the scan, or around it, to within a sixteenth of its side.
    """
    patch = np.array(config.input_shape)
    scan_centre = (np.array(shape) - 1) / 2
    # Offsets are in voxels, from the scan's centre to the patch's.
    max_offset = np.abs(shape - patch) / 2 + patch // 16
    spread = max_offset + 0.5
    foreground_probability = _FOREGROUND_PROBABILITY
    if config.flat:
        # Centres are drawn up to the image's edges and moved in, or few patches would show those.
        spread = np.maximum(spread, np.divide(shape, 2))
        foreground_probability = _FLAT_FOREGROUND_PROBABILITY
    offset = random.uniform(-1, 1, 3) * spread

    point_labels = points[:, 0]
    foreground_labels = np.unique(point_labels[point_labels > 0])
    label = 0  # the background, which has points only in a sparsely labelled mask
    if len(foreground_labels) and random.random() < foreground_probability:
        label = random.choice(foreground_labels)
    voxels = points[point_labels == label, 1:]
    if len(voxels):
        voxel = random.choice(voxels)
        jitter = random.uniform(-1, 1, 3) * patch / 4
        # Move towards the voxel only along the axes where the scan is longer than the patch.
        offset = np.where(shape > patch, voxel - scan_centre + jitter, offset)

    # The patch's voxels fall on the scan's, so that without a rotation nothing is interpolated.
    half_patch = (patch - 1) / 2
    corner = np.rint(scan_centre + offset.clip(-max_offset, max_offset) - half_patch)
    return np.asarray(corner + half_patch)


def _warp(values: Any, matrix: Any, origin: Any, shape: Any, interpolator: int) -> NDArray[Any]:
    """Return an array of `shape` whose voxel i is `values` at origin + matrix @ i, or 0 outside.

    `interpolator` is one of SimpleITK's, such as `sitkLinear`.
    """
    resample = SimpleITK.ResampleImageFilter()
    resample.SetNumberOfThreads(1)
    resample.SetNumberOfWorkUnits(1)
    resample.SetSize(shape[::-1])  # SimpleITK lists an array's axes from the last
    resample.SetInterpolator(interpolator)
    itk_matrix = matrix[::-1, ::-1].ravel().tolist()
    resample.SetTransform(SimpleITK.AffineTransform(itk_matrix, origin[::-1].tolist()))
    return SimpleITK.GetArrayFromImage(resample.Execute(SimpleITK.GetImageFromArray(values)))


def _warp_slice(
    values: Any, matrix: Any, origin: Any, shape: Any, interpolator: int
) -> NDArray[Any]:
    """Do the work of `_warp` for a patch of one slice, in a fraction of SimpleITK's time."""
    z = round(origin[FLAT_AXIS])
    image = Image.fromarray(values[:, :, z].T.astype(np.float32))
    # Pillow counts from a pixel's corner, and not from its centre.
    shift = origin[:2] + 0.5 - matrix[:2, :2].sum(1) / 2
    coefficients = np.column_stack([matrix[:2, :2], shift]).ravel().tolist()
    resampling = _PILLOW_FILTERS[interpolator]
    warped = image.transform(tuple(shape[:2]), Image.Transform.AFFINE, coefficients, resampling)
    return np.asarray(warped).T[..., None].astype(values.dtype)


def _vary_values(
    config: Config, patch: NDArray[np.float32], random: np.random.Generator, *, is_colour: bool
) -> NDArray[np.float32]:
    """Return a patch with random changes: of a photo's colours together, or of each channel."""
    if is_colour and config.flat:
        return flat_augmentation.vary_colour_image(patch, random)
    channels = []
    for values, scheme in zip(np.moveaxis(patch, 3, 0), config.normalization, strict=True):
        is_ct = scheme.startswith("ct")
        values = np.ascontiguousarray(values)
        channels.append(augmentation.vary_intensities(config, values, random, is_ct=is_ct))
    return np.stack(channels, -1)


def read_patch(
    config: Config, train: SurveyedCases, item: int, random: np.random.Generator
) -> Batch:
    """Cut a random, augmented patch from the case `item`, and return its voxels and its codes."""
    assert train.targets
    # The scan is (x, y, z, channel). `points` has voxels of each label to centre a patch on.
    scan, mask, points = prepared_cases.open_case(train.folders[item])
    shape = config.input_shape
    centre = _draw_centre(config, mask.shape, points, random)
    matrix = np.eye(3)
    if config.augment:
        draw_pose = flat_augmentation.draw_pose if config.flat else augmentation.draw_pose
        matrix, shift = draw_pose(config, random)
        centre += shift

    # Only the box that the rotated patch reaches is read from the disk.
    half_patch = (np.array(shape) - 1) / 2
    reach = np.abs(matrix) @ half_patch + 1
    start = np.floor(centre - reach).astype(int).clip(0, np.array(mask.shape) - 1)
    stop = np.maximum(np.ceil(centre + reach).astype(int), start + 1)
    box = tuple(map(slice, start, stop))
    # Where the patch's first voxel lies within that box.
    origin = centre - matrix @ half_patch - start

    warp = _warp_slice if config.flat else _warp
    channels = [
        warp(values.astype(np.float32), matrix, origin, shape, SimpleITK.sitkLinear)
        for values in np.moveaxis(scan[box], 3, 0)
    ]
    patch = np.stack(channels, -1)
    if config.augment:
        patch = _vary_values(config, patch, random, is_colour=train.is_colour)
    codes = warp(mask[box], matrix, origin, shape, SimpleITK.sitkNearestNeighbor)
    # An odd number of flips makes a mirror image, in which left and right labels swap.
    is_mirrored = bool(np.linalg.det(matrix) < 0)
    return patch, train.targets.translate_codes(item, codes, is_mirrored=is_mirrored)


def _make_batch(config: Config, train: SurveyedCases, number: int) -> Batch:
    """Return the training's batch `number`, counted over all epochs and all ranks."""
    scans = []
    masks = []
    for position in range(number * config.batch_size, (number + 1) * config.batch_size):
        cycle, place = divmod(position, len(train))  # every case comes once in a cycle
        order = np.random.default_rng([_ORDER_STREAM, config.seed, cycle]).permutation(len(train))
        random = np.random.default_rng([_PATCH_STREAM, config.seed, position])
        scan, mask = read_patch(config, train, order[place], random)
        scans.append(scan)
        masks.append(mask)
    return np.stack(scans), np.stack(masks)


def count_threads() -> int:
    """Return the number of threads that make batches, each a whole one."""
    return min(machine.count_cores(), _MAX_THREADS)


def load_training_batches(
    config: Config, train: SurveyedCases, epoch: int, rank: int, world: int, first: int = 0
) -> Iterator[Batch]:
    """Yield one rank's batches of an epoch from its step `first` on. Threads make them ahead.

    `world` is the number of ranks.
    """
    assert config.epoch_steps
    for folder in train.folders:
        prepared_cases.read_headers(folder)
    steps = range(epoch * config.epoch_steps + first, (epoch + 1) * config.epoch_steps)
    positions = (step * world + rank for step in steps)
    yield from map_ahead(partial(_make_batch, config, train), positions, count_threads())
