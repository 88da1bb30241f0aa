"""Which part of an image the network sees. Both loaders take their windows from here."""

from typing import NamedTuple

from common.data.order import Sample, random_box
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
    return Window(
        random_box(random, width, height, config.rand_crop_scale, config.rand_crop_ratio), mirror
    )


def _centre_box(config: Config, width: int, height: int) -> Box:
    """What a resize and then a centre crop would keep, rounded as torchvision does."""

    def span(side: int) -> tuple[float, float]:
        resized = side * config.resize_short // min(width, height)
        start = round((resized - config.crop_size) / 2)
        return start * side / resized, (start + config.crop_size) * side / resized

    (left, right), (top, bottom) = span(width), span(height)
    return left, top, right, bottom


def pixel_statistics(config: Config) -> tuple[list[float], list[float]]:
    """The mean and deviation in units of raw pixels."""
    scale = config.normalize_scale
    return [m / scale for m in config.normalize_mean], [s / scale for s in config.normalize_std]
