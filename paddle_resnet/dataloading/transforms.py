"""Which part of an image the network sees. Both loaders take their crops from here."""

from typing import NamedTuple

from common.data.order import Sample
from common.images.transform import Box, draw_crop_box
from paddle_resnet.config import Config

_MIRROR_PROBABILITY = 0.5


class Crop(NamedTuple):
    box: Box  # left, top, right, bottom
    mirror: bool


def choose_crop(config: Config, sample: Sample, width: int, height: int) -> Crop:
    """Return a random crop for a training sample, and the test transform's crop for any other."""
    is_training = sample.draw is not None  # `draw` is the seed of the sample's augmentation
    if not is_training:
        return Crop(config.test_transform.compute_box(width, height), mirror=False)
    random = sample.generator()
    # This is drawn even without --flip, so that the box does not depend on that flag.
    would_mirror = bool(random.random() < _MIRROR_PROBABILITY)
    box = draw_crop_box(
        random,
        width,
        height,
        config.crop_scale,
        config.rand_crop_ratio,
        is_whole=config.whole_picture,
    )
    return Crop(box, mirror=would_mirror and config.flip)
