"""What a loader process makes of a list of samples: a batch, or all of one but its crops.

A `Sample` names an image by its position in the split, `item`. In training it also has a `draw`,
the seed, epoch and position from which its augmentation is drawn.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from common.data.order import Sample
from common.errors import UsageError
from common.images.splits import Split
from common.images.tuning.augmentation import Augmentation, MixedLabels
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import augment, transforms
from pytorch_fixres_npu.dataloading.cache import Cache

_V2_JITTER = 0.05  # the colour jitter of fine-tuning with --transform v2


class Batch(NamedTuple):
    items: torch.Tensor  # the images' positions in their split; stays on the host
    pixels: Any  # uint8, N x H x W x 3; or, on its way from a loader process, what makes them
    labels: Any  # a tensor or, with mixup or CutMix, `MixedLabels` of tensors
    draws: torch.Tensor | None  # the random numbers of `Augment`'s flip and colour jitter


class Batches(Dataset[Batch | str]):
    """A dataset whose key is a list of samples, and whose value is their batch or an error."""

    def __init__(self, config: Config, split: Split, cache: Cache | None = None) -> None:
        self.config = config
        self.split = split
        self.cache = cache

    def __getitem__(self, samples: list[Sample]) -> Batch | str:
        try:
            return self.load(samples)
        except UsageError as error:
            return str(error)  # raised in a worker, it would come back wrapped in a traceback

    def load(self, samples: list[Sample]) -> Batch:
        """Crop, augment and mix the samples' images, and return them with their labels."""
        items = [sample.item for sample in samples]
        crops, draws = zip(*map(self.crop, samples), strict=True)
        # TrivialAugment and erasing work on each crop, and mixup and CutMix on the batch.
        crop_height = len(crops[0])
        augmentation = Augmentation(self.config, crop_height)
        augmented = list(map(augmentation.apply, crops, samples))
        pixels = augmentation.mix(np.stack(augmented), samples)

        labels = self.get_labels(items)
        targets: torch.Tensor | MixedLabels = torch.from_numpy(labels)
        # With mixup or CutMix: each image's label, its partner's label, and the partner's weight.
        if mixed_targets := augmentation.targets(labels, samples):
            targets = MixedLabels(*map(torch.from_numpy, mixed_targets))
        return Batch(
            items=torch.tensor(items),
            pixels=torch.from_numpy(pixels),
            labels=targets,
            draws=None if draws[0] is None else torch.from_numpy(np.stack(draws)),
        )

    def get_labels(self, items: list[int]) -> Any:
        """Return each image's class or, where an image may have several, its row of all classes."""
        label_sets = self.split.label_sets
        return self.split.labels[items] if label_sets is None else label_sets[items]

    def draw_flip_and_jitter(self, random: np.random.Generator) -> Any:
        """Return a row for `Augment`. These are the first numbers that a sample draws."""
        jitter = _V2_JITTER if self.config.is_finetune else self.config.jitter
        return augment.draw(random, jitter, may_flip=self.config.flip)

    def crop(self, sample: Sample) -> tuple[transforms.Pixels, Any]:
        """Return a sample's crop, and the numbers for its flip and jitter if it gets those."""
        config = self.config
        if self.cache:
            image = self.cache[sample.item]
        else:
            image = transforms.read(self.split.file(sample.item), self.split.reading)
        # A sample for evaluation has no draw, and v1 fine-tunes on the test transform.
        if sample.draw is None or (config.is_finetune and config.transform == "v1"):
            return transforms.centre_crop(config, image), None
        random = sample.generator()
        draw = self.draw_flip_and_jitter(random)
        if config.is_finetune:
            return transforms.centre_crop(config, image, shift=random.uniform(-1, 1)), draw
        epoch = sample.draw[1]  # `sample.draw` is (seed, epoch, position)
        return transforms.random_crop(config, image, random, epoch), draw

    def finish(self, batch: Batch, place: torch.device) -> Any:
        """Return a batch's pixels on the device. This runs in the process that trains."""
        return batch.pixels.to(place, non_blocking=True)
