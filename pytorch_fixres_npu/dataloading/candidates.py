"""The augmentations of a training that --check-augmentation may turn off."""

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from common.images.tuning import augmentation_check
from common.images.tuning.label_loss import Candidate
from pytorch_fixres_npu.config import Config

_UPSIDE_DOWN = Candidate(
    "flip_vertical", {"flip_vertical": False}, lambda image, _: ImageOps.flip(image), is_flip=True
)


def list_candidates(config: Config) -> list[Candidate]:
    """Return the augmentations of this training, each with the settings that turn it off."""
    if not config.gradient_epochs:
        return []
    # FixRes's fine-tuning flips images only with --transform v2, and has no random crops to check.
    if config.is_finetune:
        return [augmentation_check.MIRROR] if config.transform == "v2" else []

    def jitter(image: Image.Image, random: np.random.Generator) -> Image.Image:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(1 + random.uniform(-config.jitter, config.jitter))
        return image

    return [
        augmentation_check.MIRROR,
        _UPSIDE_DOWN,
        augmentation_check.build_crop_candidate(config),
        Candidate("jitter", {"jitter": 0.0}, jitter),
    ]
