"""From an image to the network's input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from common.data.order import Sample
from common.images.transform import draw_random_view
from mindspore_slb.config import CIFAR_SIDE, STATISTICS, Config

_SHIFT = 4


def view(config: Config, image: Image.Image, sample: Sample) -> NDArray[np.uint8]:
    """The pixels, [side, side, 3]. A sample with a draw is augmented."""
    if sample.draw is None:
        return config.test_transform.view(image)
    random, side = sample.generator(), config.image_size
    if config.transforms == "imagenet":
        return draw_random_view(image, side, random, config)
    image = ImageOps.fit(image, (CIFAR_SIDE, CIFAR_SIDE), Image.Resampling.BILINEAR)
    left, top = random.integers(-_SHIFT, _SHIFT + 1, 2).tolist()
    image = image.crop((left, top, left + CIFAR_SIDE, top + CIFAR_SIDE))  # pads with zeros
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
    return pixels[:, ::-1] if random.random() < 0.5 and config.flip else pixels


def normalise(config: Config, views: list[NDArray[np.uint8]]) -> NDArray[Any]:
    """A float32 batch, [images, 3, side, side]."""
    mean, deviation = (
        255 * np.array(values, np.float32)[:, None, None]
        for values in STATISTICS[config.transforms]
    )
    batch = np.empty((len(views), 3, *views[0].shape[:2]), np.float32)
    for planes, pixels in zip(batch, views, strict=True):  # an image at a time stays in the cache
        planes[:] = pixels.transpose(2, 0, 1)
        planes -= mean
        planes /= deviation
    return batch
