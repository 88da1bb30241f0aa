"""From an image to the network's input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from common.data.order import Sample
from common.images.transform import draw_random_view
from mindspore_slb.config import CIFAR_SIDE, NORMALISATIONS, Config

_MAX_SHIFT = 4  # pixels of a 32 px image, in each direction
_FLIP_PROBABILITY = 0.5


def crop_image(config: Config, image: Image.Image, sample: Sample) -> NDArray[np.uint8]:
    """Return the pixels that the network sees, [side, side, 3].

    A training sample has a `draw`, which seeds its augmentation. Others get the test transform.
    """
    if sample.draw is None:
        return config.test_transform.view(image)
    if config.transforms == "imagenet":
        return draw_random_view(image, config.image_size, sample.generator(), config)
    return _shift_and_flip(config, image, sample.generator())


def _shift_and_flip(
    config: Config, image: Image.Image, random: np.random.Generator
) -> NDArray[np.uint8]:
    """Augment as is usual for CIFAR-10, at 32 px, and then resize to the network's input."""
    image = ImageOps.fit(image, (CIFAR_SIDE, CIFAR_SIDE), Image.Resampling.BILINEAR)
    left, top = random.integers(-_MAX_SHIFT, _MAX_SHIFT + 1, 2).tolist()
    image = image.crop((left, top, left + CIFAR_SIDE, top + CIFAR_SIDE))  # pads with zeros
    image = image.resize((config.image_size, config.image_size), Image.Resampling.BILINEAR)
    pixels = np.asarray(image)
    if config.flip and random.random() < _FLIP_PROBABILITY:
        return pixels[:, ::-1]
    return pixels


def normalise(config: Config, crops: list[NDArray[np.uint8]]) -> NDArray[Any]:
    """Return the crops as a normalised float32 batch, [images, 3, side, side]."""
    normalisation = NORMALISATIONS[config.transforms]
    mean = 255 * np.array(normalisation.mean, np.float32)[:, None, None]
    std = 255 * np.array(normalisation.std, np.float32)[:, None, None]
    height, width = crops[0].shape[:2]
    batch = np.empty((len(crops), 3, height, width), np.float32)
    # One image at a time, which stays in the CPU's cache.
    for planes, pixels in zip(batch, crops, strict=True):
        planes[:] = pixels.transpose(2, 0, 1)
        planes -= mean
        planes /= std
    return batch
