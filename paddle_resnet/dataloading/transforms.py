"""Which part of an image the network sees. Both loaders take their windows from here."""

from typing import NamedTuple

from common.data.order import Sample
from common.images.transform import Box, draw_crop_box
from paddle_resnet.config import Config


class Window(NamedTuple):
    box: Box
    mirror: bool


def window(config: Config, sample: Sample, width: int, height: int) -> Window:
    if sample.draw is None:
        return Window(config.test_transform.compute_box(width, height), mirror=False)
    random = sample.generator()
    mirror = bool(random.random() < 0.5) and config.flip
    limits = (config.crop_scale, config.rand_crop_ratio)
    return Window(
        draw_crop_box(random, width, height, *limits, is_whole=config.whole_picture), mirror
    )
