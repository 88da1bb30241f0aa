"""The plain loader's decoder, which needs only Pillow."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from PIL import Image

from common.data.order import Sample
from common.images.splits import Split
from common.images.tuning.augmentation import Augmentation, Pixels
from paddle_resnet.config import Config
from paddle_resnet.dataloading import transforms


class PlainDecoder:
    """Decodes a batch in threads, since Pillow releases the GIL while it decodes and resizes."""

    def __init__(self, config: Config, pool: ThreadPoolExecutor) -> None:
        self._config = config
        self._pool = pool
        mean = np.array(config.test_transform.mean)[:, None]
        std = np.array(config.test_transform.std)[:, None]
        # For each channel, the normalised value of each of the 256 pixel values.
        self._lookup_tables = ((np.arange(256) - mean) / std).astype(np.float32)

    def prepare(self, train: Split) -> None:
        """Do nothing: Pillow needs no preparation."""

    def decode(self, split: Split, samples: Sequence[Sample]) -> NDArray[Any]:
        """Return the samples as one cropped, augmented and normalised array."""
        config = self._config
        is_training = samples[0].draw is not None  # only training samples have a random seed
        size = config.training_image_size if is_training else config.image_size
        augmentation = Augmentation(config, size)

        def load(sample: Sample) -> Pixels:
            image = split.image(sample.item)
            crop = transforms.choose_crop(config, sample, image.width, image.height)
            pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, crop.box))
            if crop.mirror:
                pixels = pixels[:, ::-1]
            return augmentation.apply(pixels, sample)

        images = np.stack(list(self._pool.map(load, samples)))
        images = augmentation.mix(images, samples)  # mixup or CutMix, if one is on

        dtype = np.float16 if config.dali_output_fp16 else np.float32
        batch = np.zeros(config.batch_shape(len(samples), size), dtype)
        channels_first_view = batch.transpose(0, 3, 1, 2) if config.data_layout == "NHWC" else batch
        list(self._pool.map(self._normalise_into, channels_first_view, images))  # waits for all
        return batch

    def _normalise_into(self, planes: NDArray[Any], pixels: Pixels) -> None:
        """Write one image's normalised channels into `planes`. A fourth plane stays zero."""
        for channel, table in enumerate(self._lookup_tables):
            planes[channel] = table[pixels[..., channel]]

    def to_tensor(self, decoded: NDArray[Any]) -> paddle.Tensor:
        return paddle.to_tensor(decoded)
