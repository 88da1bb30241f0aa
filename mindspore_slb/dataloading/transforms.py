"""From an image to the network's input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from common.data.images import photo_view
from common.data.order import Sample
from mindspore_slb.config import Config

STATISTICS = {
    "cifar10": {"mean": [0.4914, 0.4822, 0.4465], "deviation": [0.2023, 0.1994, 0.2010]},
    "imagenet": {"mean": [0.485, 0.456, 0.406], "deviation": [0.229, 0.224, 0.225]},
}
_CIFAR_SIDE, _SHIFT = 32, 4


def view(config: Config, image: Image.Image, sample: Sample) -> NDArray[np.uint8]:
    """The pixels, [side, side, 3]. A sample with a draw is augmented."""
    random = None if sample.draw is None else sample.generator()
    side = config.train_image_size if random else config.eval_image_size
    if config.transforms == "imagenet":
        return photo_view(image, side, random, config.rand_crop_scale, config.crop_fraction)
    image = ImageOps.fit(image, (_CIFAR_SIDE, _CIFAR_SIDE), Image.Resampling.BILINEAR)
    if random:
        left, top = random.integers(-_SHIFT, _SHIFT + 1, 2).tolist()
        image = image.crop((left, top, left + _CIFAR_SIDE, top + _CIFAR_SIDE))  # pads with zeros
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
    return pixels[:, ::-1] if random and random.random() < 0.5 else pixels


def normalise(config: Config, views: list[NDArray[np.uint8]]) -> NDArray[Any]:
    """A float32 batch, [images, 3, side, side]."""
    mean, deviation = (
        255 * np.array(values, np.float32)[:, None, None]
        for values in STATISTICS[config.transforms].values()
    )
    batch = np.stack(views).transpose(0, 3, 1, 2).astype(np.float32, order="C")
    batch -= mean
    batch /= deviation
    return batch
