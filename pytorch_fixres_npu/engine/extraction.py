"""Computing a backbone's features of a split, on one rank and within a bound on the memory.

The heads, two small classifiers on the backbone, are fitted to them. A *shard* is the features of
about `_IMAGES_PER_SHARD` images, which the cache stores as one entry.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from common import watchdog
from common.data import order
from common.errors import RunError
from common.images.splits import Split
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine.feature_cache import FeatureCache
from pytorch_fixres_npu.modeling import heads, networks
from pytorch_fixres_npu.modeling.ridge import Floats
from pytorch_fixres_npu.modeling.stages import Features

_MOST_IMAGES = 20_000  # that the heads are fitted to
_MOST_BYTES = 2 * 2**30  # of those images' features, and of what one pass adds to the cache
_FEWEST_OF_A_CLASS = 3  # in a sample, so that the class can be cross-validated
_IMAGES_PER_SHARD = 128
_BATCH_SIZE_ON_A_CPU = 8  # a small batch stays in the processor's cache
_BATCH_SIZE_ON_AN_ACCELERATOR = 32
_SAMPLE_STREAM = 5  # keeps the sample's random numbers apart from others of the same seed


def draw_sample(train: Split, limit: int, seed: int) -> Split:
    """Return about `limit` images. Each class has its share, and a rare class stays whole.

    A class is rare if it has under half of what equal shares would give it.
    """
    if len(train) <= limit:
        return train
    classes, class_sizes = np.unique(train.labels, return_counts=True)
    # Each class gets up to `floor` images, and what is left is shared by the classes' sizes.
    floor = max(_FEWEST_OF_A_CLASS, limit // (2 * len(classes)))
    guaranteed = np.minimum(class_sizes, floor)
    beyond = class_sizes - guaranteed
    quotas = guaranteed + beyond * max(0, limit - guaranteed.sum()) // max(1, beyond.sum())
    # Ranking the images by their content keeps most of a sample, and so its cached features,
    # when labels change or images are added.
    # XOR with a seeded mask makes that ranking depend on the seed too.
    contents = np.array([int(digest or "0", 16) for digest in train.file_digests()], np.uint64)
    mask = np.random.default_rng([_SAMPLE_STREAM, seed]).integers(2**64, dtype=np.uint64)
    ranking = np.argsort(contents ^ mask, kind="stable")
    ranked_labels = train.labels[ranking]
    is_chosen = np.zeros(len(train), bool)
    for label, quota in zip(classes, quotas, strict=True):
        is_chosen[ranking[ranked_labels == label][:quota]] = True
    return train.subset(is_chosen)


def _count_bytes(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features)


def can_grow(features: Features, classes: int, area_ratio: float) -> bool:
    """Return whether the smallest sample still fits in memory if the images' area grows so much."""
    bytes_per_image = area_ratio * _count_bytes(features) / len(features.last)
    return _FEWEST_OF_A_CLASS * classes * bytes_per_image <= _MOST_BYTES


class Extractor:
    """A backbone's features under the test transform. Patches come in float16, to save room."""

    def __init__(
        self,
        config: Config,
        group: ProcessGroup,
        backbone: Any,
        log: Log,
        *,
        uses_cache: bool,
        is_exact: bool = False,
    ) -> None:
        """With `uses_cache`, features are read from the cache on disk, and new ones added to it.

        `is_exact` asks for float32, as scores need. Otherwise the backbone may run in bfloat16.
        """
        self._config = config
        self._group = replace(group, rank=0, size=1)
        self._backbone = backbone
        self._log = log
        self._uses_cache = uses_cache
        self._uses_bfloat16 = not is_exact and group.device.dtype(config) == torch.bfloat16

    @cached_property
    def _weights_digest(self) -> str:
        weights = networks.copy_weights(self._backbone)
        return weight_loader.digest(networks.remove_classifier(self._config.model, weights))

    def _compute(self, split: Split) -> Iterator[Features]:
        """Yield the features of each batch, in the split's order and on the CPU."""
        config = self._config
        device = self._group.device
        normalise = Augment(device.layout, config.mean, config.std).to(device.place)
        batch_size = _BATCH_SIZE_ON_A_CPU if device.kind == "cpu" else _BATCH_SIZE_ON_AN_ACCELERATOR
        samples = order.list_evaluation_batches(len(split), batch_size, rank=0, world=1)
        largest_half = torch.finfo(torch.float16).max
        self._backbone.eval()
        for batch in Loader(config, self._group, split).batches(samples):
            autocast = torch.autocast(device.kind, torch.bfloat16, enabled=self._uses_bfloat16)
            with torch.no_grad(), autocast:
                images = normalise(batch.pixels)
                _logits, features = heads.read_features(config.model, self._backbone, images)
            if not (features.last.isfinite().all() and features.statistics.isfinite().all()):
                raise RunError("the network's features are not finite. Start from other weights.")
            patches = features.patches.clamp(-largest_half, largest_half).half().contiguous()
            self._log.advance(len(images))
            yield Features(features.last.cpu(), features.statistics.cpu(), patches.cpu())

    def _compute_shards(self, split: Split) -> Iterator[Features]:
        """Yield the features of each shard, in the split's order and on the CPU."""
        batches = self._compute(split)
        for first in batches:
            # A shard is this batch and as many of the next as fit. They are joined field by field.
            others = itertools.islice(batches, max(0, _IMAGES_PER_SHARD // len(first.last) - 1))
            yield Features(*map(torch.cat, zip(first, *others, strict=True)))

    def compute_last(self, split: Split) -> Floats:
        """Return the input of the backbone's classifier for each image, without the cache."""
        return torch.cat([features.last for features in self._compute(split)]).numpy()

    def measure_pooled_widths(self) -> list[int]:
        """Return how many of the pooled head's inputs come from each layer of the backbone."""
        config = self._config
        blank = torch.zeros(1, 3, *config.test_transform.shape, device=self._group.device.place)
        return heads.measure_pooled_widths(config.model, self._backbone.eval(), blank)

    def draw_affordable_sample(self, train: Split) -> Split:
        """Return all the images or, if their features would take too much memory, a sample."""
        # The first image's features show how much memory each image needs.
        (features,) = self._compute(train.take(np.arange(1)))
        limit = min(_MOST_IMAGES, _MOST_BYTES // _count_bytes(features))
        return draw_sample(train, limit, self._config.seed)

    def iterate(self, split: Split) -> Iterator[tuple[list[int], Features]]:
        """Yield every image's features once, in parts, with their positions in the split."""
        config = self._config
        digests = split.file_digests()
        is_missing = np.ones(len(split), bool)
        store = None
        # The cache knows an image by its file's digest. Its key is all else that shapes the
        # features.
        if self._uses_cache and all(digests):
            arithmetic = (self._group.device.kind, self._uses_bfloat16, torch.__version__)
            view = (config.test_transform, split.reading)
            store = FeatureCache((config.model, self._weights_digest, *view, *arithmetic))
            for items, features in store.read(digests):
                is_missing[items] = False
                watchdog.heartbeat()
                yield items, features
        missing = np.flatnonzero(is_missing)
        if not len(missing):
            return
        done = 0
        stored_bytes = 0
        try:
            with self._log.progress(f"features at {config.image_size} px", len(missing)):
                for features in self._compute_shards(split.take(missing)):
                    items = missing[done : done + len(features.last)].tolist()
                    done += len(items)
                    if store and stored_bytes < _MOST_BYTES:
                        stored_bytes += _count_bytes(features)
                        store.add([digests[item] for item in items], features)
                    yield items, features
        finally:  # what an interrupted command has computed serves the next
            if store:
                store.update_catalogue()

    def extract(self, split: Split) -> Features:
        """Return the features of all images of a split, in its order."""
        whole: list[torch.Tensor] = []
        for items, features in self.iterate(split):
            if not whole:
                whole = [part.new_empty((len(split), *part.shape[1:])) for part in features]
            for tensor, part in zip(whole, features, strict=True):
                tensor[items] = part
        return Features(*whole)
