"""Which part of an image the network sees. Both loaders take their windows from here."""

import math
from typing import NamedTuple

import numpy as np

from common.order import Sample
from paddle_resnet.config import Config

Box = tuple[float, float, float, float]  # left, top, right, bottom in the upright image


class Window(NamedTuple):
    box: Box
    mirror: bool


def window(config: Config, sample: Sample, width: int, height: int) -> Window:
    if sample.draw is None:
        return Window(_centre_box(config, width, height), mirror=False)
    random = sample.generator()
    mirror = bool(random.random() < 0.5)
    return Window(_random_box(config, random, width, height), mirror)


def _centre_box(config: Config, width: int, height: int) -> Box:
    """What a resize and then a centre crop would keep, rounded as torchvision does."""

    def span(side: int) -> tuple[float, float]:
        resized = side * config.resize_short // min(width, height)
        start = round((resized - config.crop_size) / 2)
        return start * side / resized, (start + config.crop_size) * side / resized

    (left, right), (top, bottom) = span(width), span(height)
    return left, top, right, bottom


def _random_box(config: Config, random: np.random.Generator, width: int, height: int) -> Box:
    narrowest, widest = config.rand_crop_ratio
    for _ in range(100):
        area = width * height * random.uniform(*config.rand_crop_scale)
        ratio = math.exp(random.uniform(math.log(narrowest), math.log(widest)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            break
    else:  # a panorama or a strip: the largest window of an allowed shape
        w, h = min(width, math.ceil(height * widest)), min(height, math.ceil(width / narrowest))
    left, top = int(random.integers(width - w + 1)), int(random.integers(height - h + 1))
    return left, top, left + w, top + h


def pixel_statistics(config: Config) -> tuple[list[float], list[float]]:
    """The mean and deviation in units of raw pixels."""
    scale = config.normalize_scale
    return [m / scale for m in config.normalize_mean], [s / scale for s in config.normalize_std]
