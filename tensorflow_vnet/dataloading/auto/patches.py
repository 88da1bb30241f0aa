"""Training batches of patches, read from the cache. Each is a function of seed and position."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import SimpleITK
from numpy.typing import NDArray

from common import machine
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto import augmentation, prepared_cases
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.dataloading.cases import Batch

_ON_FOREGROUND = 2 / 3
_THREADS = 8  # at most


def _centre(
    config: Config, shape: Any, points: NDArray[Any], random: np.random.Generator
) -> NDArray[np.float64]:
    """Near a voxel of a label that is drawn evenly, or anywhere; but barely past the edges."""
    patch, middle = np.array(config.input_shape), (np.array(shape) - 1) / 2
    room = np.abs(shape - patch) / 2 + patch // 16
    offset = random.uniform(-1, 1, 3) * (room + 0.5)
    label, present = 0, np.unique(points[points[:, 0] > 0, 0])
    if len(present) and random.random() < _ON_FOREGROUND:
        label = random.choice(present)
    if len(own := points[points[:, 0] == label, 1:]):
        near = random.choice(own) - middle + random.uniform(-1, 1, 3) * patch / 4
        offset = np.where(shape > patch, near, offset)
    half = (patch - 1) / 2
    return np.asarray(np.rint(middle + offset.clip(-room, room) - half) + half)


def _warped(values: Any, pose: Any, origin: Any, shape: Any, interpolator: int) -> NDArray[Any]:
    """Voxel i of the result is `values` at origin + pose @ i, and 0 outside."""
    resample = SimpleITK.ResampleImageFilter()
    resample.SetNumberOfThreads(1)
    resample.SetNumberOfWorkUnits(1)
    resample.SetSize(shape[::-1])  # SimpleITK lists an array's axes from the last
    resample.SetInterpolator(interpolator)
    matrix = pose[::-1, ::-1].ravel().tolist()
    resample.SetTransform(SimpleITK.AffineTransform(matrix, origin[::-1].tolist()))
    return SimpleITK.GetArrayFromImage(resample.Execute(SimpleITK.GetImageFromArray(values)))


def read_patch(
    config: Config, train: SurveyedCases, item: int, random: np.random.Generator
) -> Batch:
    assert train.targets
    scan, mask, points = prepared_cases.open_case(train.folders[item])
    shape, half = config.input_shape, (np.array(config.input_shape) - 1) / 2
    centre = _centre(config, mask.shape, points, random)
    pose = np.eye(3)
    if config.augment:
        pose, shift = augmentation.random_pose(config, random)
        centre += shift
    reach = np.abs(pose) @ half + 1
    low = np.floor(centre - reach).astype(int).clip(0, np.array(mask.shape) - 1)
    box = tuple(map(slice, low, np.maximum(np.ceil(centre + reach).astype(int), low + 1)))
    place, channels = (pose, centre - pose @ half - low, shape), []
    for channel, kind in enumerate(config.normalization):
        values = _warped(scan[box][..., channel].astype(np.float32), *place, SimpleITK.sitkLinear)
        if config.augment:
            values = augmentation.random_intensities(config, values, kind.startswith("ct"), random)
        channels.append(values)
    codes = _warped(mask[box], *place, SimpleITK.sitkNearestNeighbor)
    return np.stack(channels, -1), train.targets.codes(item, codes, bool(np.linalg.det(pose) < 0))


def _batch(config: Config, train: SurveyedCases, number: int) -> Batch:
    patches = []
    for position in range(number * config.batch_size, (number + 1) * config.batch_size):
        turn, place = divmod(position, len(train))  # every case comes once in a turn
        item = np.random.default_rng([0, config.seed, turn]).permutation(len(train))[place]
        random = np.random.default_rng([1, config.seed, position])
        patches.append(read_patch(config, train, item, random))
    return np.stack([scan for scan, _ in patches]), np.stack([mask for _, mask in patches])


def training_batches(
    config: Config, train: SurveyedCases, epoch: int, rank: int, world: int, first: int = 0
) -> Iterator[Batch]:
    """Yield one rank's batches of an epoch, which threads make ahead of the steps."""
    assert config.epoch_steps
    threads, ahead = min(machine.count_cores(), _THREADS), deque[Future[Batch]]()
    with ThreadPoolExecutor(threads) as pool:
        for step in range(epoch * config.epoch_steps + first, (epoch + 1) * config.epoch_steps):
            ahead.append(pool.submit(_batch, config, train, step * world + rank))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (batch.result() for batch in ahead)
