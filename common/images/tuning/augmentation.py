"""TrivialAugment, random erasing, mixup and CutMix, on 8-bit crops and before normalisation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from common.data.order import Sample
from common.images.protocols import TuningConfig

Pixels = NDArray[np.uint8]
_BILINEAR = Image.Resampling.BILINEAR
_MEAN_COLOUR = (124, 116, 104)  # of ImageNet, so zero once it is normalised
_LEVELS = 31  # of TrivialAugment's magnitude
_ERASED_SHARE = (0.02, 0.33)  # of the image's area
_ERASED_ASPECT = (0.3, 3.3)
_ERASE_ATTEMPTS = 10
# The first word of a generator's seed, so that draws for different purposes are independent.
_IMAGE_STREAM = 3
_MIX_STREAM = 4


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    """Return the image under an affine map, whose `matrix` is six numbers, row by row."""
    return image.transform(image.size, Image.Transform.AFFINE, matrix, _BILINEAR)


# TrivialAugment's wide space (Müller and Hutter, 2021). Each takes a magnitude from -1 to 1.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, _: image,
    "shear_x": lambda image, m: _affine(image, 1, 0.99 * m, 0, 0, 1, 0),
    "shear_y": lambda image, m: _affine(image, 1, 0, 0, 0.99 * m, 1, 0),
    "translate_x": lambda image, m: _affine(image, 1, 0, int(32 * m), 0, 1, 0),
    "translate_y": lambda image, m: _affine(image, 1, 0, 0, 0, 1, int(32 * m)),
    "rotate": lambda image, m: image.rotate(135 * m, _BILINEAR),
    "brightness": lambda image, m: ImageEnhance.Brightness(image).enhance(1 + 0.99 * m),
    "colour": lambda image, m: ImageEnhance.Color(image).enhance(1 + 0.99 * m),
    "contrast": lambda image, m: ImageEnhance.Contrast(image).enhance(1 + 0.99 * m),
    "sharpness": lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + 0.99 * m),
    "posterise": lambda image, m: ImageOps.posterize(image, 8 - round(6 * abs(m))),
    "solarise": lambda image, m: ImageOps.solarize(image, round(255 * (1 - abs(m)))),
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalise": lambda image, _: ImageOps.equalize(image),
}


def _trivial_augment(pixels: Pixels, random: np.random.Generator) -> Pixels:
    """Apply one random operation, with a random magnitude from -1 to 1."""
    operation = list(OPERATIONS.values())[random.integers(len(OPERATIONS))]
    magnitude = random.integers(_LEVELS) / (_LEVELS - 1) * random.choice((-1, 1))
    return np.asarray(operation(Image.fromarray(pixels), float(magnitude)))


def _erase(pixels: Pixels, random: np.random.Generator) -> Pixels:
    """Cover 2 to 33% of the image with a rectangle, as Zhong et al. (2020) do."""
    side = len(pixels)
    erased = pixels.copy()
    narrowest, widest = _ERASED_ASPECT
    for _ in range(_ERASE_ATTEMPTS):
        area = side * side * random.uniform(*_ERASED_SHARE)
        ratio = math.exp(random.uniform(math.log(narrowest), math.log(widest)))
        height = round(math.sqrt(area * ratio))
        width = round(math.sqrt(area / ratio))
        if height < side and width < side:
            top = random.integers(side - height + 1)
            left = random.integers(side - width + 1)
            erased[top : top + height, left : left + width] = _MEAN_COLOUR
            break
    return erased


class MixedLabels(NamedTuple):
    """The labels of mixed images. Each is `second` by its weight, and `first` by the rest."""

    first: Any
    second: Any
    weights: Any


class _Mix(NamedTuple):
    weight: float  # of the other image
    box: tuple[slice, slice] | None  # CutMix's; mixup blends the whole image


@dataclass(frozen=True)
class Augmentation:
    """The augmentations that the config turns on, for square crops of `side` pixels.

    A training sample's `draw` is the seed of its random choices, which follows from the run's seed,
    the epoch and the position. A sample to evaluate on has None there.
    """

    config: TuningConfig
    side: int

    @property
    def mixes(self) -> bool:
        return bool(self.config.mixup or self.config.cutmix)

    @property
    def is_on(self) -> bool:
        return bool(self.mixes or self.config.trivial_augment or self.config.random_erasing)

    def apply(self, pixels: Pixels, sample: Sample) -> Pixels:
        """Augment one crop, [side, side, 3], unless the sample is one to evaluate on."""
        if sample.draw is None or not self.is_on:
            return pixels
        random = np.random.default_rng([_IMAGE_STREAM, *sample.draw])
        if self.config.trivial_augment:
            pixels = _trivial_augment(pixels, random)
        if random.random() < self.config.random_erasing:
            pixels = _erase(pixels, random)
        return pixels

    def mix(self, batch: Pixels, samples: Sequence[Sample]) -> Pixels:
        """Apply mixup or CutMix to a batch [images, side, side, 3], if either is on.

        Each image is mixed with the one before it, and the first with the last.
        """
        drawn = self._draw_mix(samples)
        if drawn is None:
            return batch
        others = np.roll(batch, 1, axis=0)
        if drawn.box is None:
            blend = batch + np.float32(drawn.weight) * (others.astype(np.float32) - batch)
            return np.asarray(np.rint(blend), np.uint8)
        mixed = batch.copy()
        mixed[:, *drawn.box] = others[:, *drawn.box]
        return mixed

    def targets(self, labels: NDArray[Any], samples: Sequence[Sample]) -> MixedLabels | None:
        """Return the labels of a batch after `mix`, or None if the batch is not mixed."""
        drawn = self._draw_mix(samples)
        if drawn is None:
            return None
        weights = np.full(len(labels), drawn.weight, np.float32)
        return MixedLabels(labels, np.roll(labels, 1, axis=0), weights)

    def _draw_mix(self, samples: Sequence[Sample]) -> _Mix | None:
        """Draw how a batch is mixed. Its first sample seeds that, so images and labels agree."""
        if samples[0].draw is None or not self.mixes:
            return None
        mixup = self.config.mixup
        cutmix = self.config.cutmix
        side = self.side
        random = np.random.default_rng([_MIX_STREAM, *samples[0].draw])
        # With both on, each takes half of the batches.
        if mixup and (not cutmix or random.random() < 0.5):
            return _Mix(random.beta(mixup, mixup), None)
        # CutMix: a square of random size around a random centre, clipped to the image.
        half = int(side * math.sqrt(random.beta(cutmix, cutmix)) / 2)
        rows, columns = (
            slice(max(centre - half, 0), min(centre + half, side))
            for centre in random.integers(side, size=2).tolist()
        )
        area = (rows.stop - rows.start) * (columns.stop - columns.start)
        return _Mix(area / side**2, (rows, columns))
