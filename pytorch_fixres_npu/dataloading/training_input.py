"""--loader: where the training images are decoded and cropped."""

import numpy as np

from common.errors import UsageError
from common.images.splits import Split
from common.images.tuning.augmentation import Augmentation
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import cache
from pytorch_fixres_npu.dataloading.batches import Batches
from pytorch_fixres_npu.dataloading.gpu_batches import JpegBatches, ResidentBatches
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup

DESCRIPTIONS = {
    "cpu": "cropped on the CPU",
    "nvjpeg": "decoded and cropped on the GPU",
    "resident": "kept and cropped on the GPU",
}
_RESIDENT_SHARE = 0.1  # of the GPU's memory, up to which a set stays there by default
_LARGEST_RESIDENT_SHARE = 0.45  # joining the images takes twice their size for a moment


def _count_decoded_bytes(config: Config, split: Split) -> float:
    """Return the size of all the split's pixels, after any shrinking by --cache-size."""
    widths = split.file_facts["width"].astype(float)
    heights = split.file_facts["height"].astype(float)
    areas = widths * heights
    if config.cache_size:
        shorter_sides = np.minimum(widths, heights).clip(min=config.cache_size)
        areas *= (config.cache_size / shorter_sides) ** 2
    return float(3 * areas.sum())


def _find_obstacle(config: Config, group: ProcessGroup) -> str | None:
    """Return why the GPU cannot cut this training's crops, if it cannot."""
    if group.device.kind != "cuda":
        return "needs a GPU"
    if config.is_finetune:
        return "cuts only random crops, and finetune has none"
    if not config.gradient_epochs:
        return "has no effect on a run that only fits the classifier"
    if Augmentation(config, config.image_size).is_on:
        return "does not go with mixup, CutMix, TrivialAugment or random erasing"
    return None


def choose(
    config: Config, group: ProcessGroup, split: Split, *, may_be_resident: bool = True
) -> str:
    """Return --loader or, for auto, resident if the split is small. Refuse an unfit one.

    auto never takes nvjpeg, since its pixels have not been confirmed for every kind of JPEG file.
    Without `may_be_resident`, auto treats the split as too large to stay on the GPU.
    """
    if config.loader == "cpu":
        return "cpu"
    if obstacle := _find_obstacle(config, group):
        if config.loader == "auto":
            return "cpu"
        raise UsageError(f"--loader {config.loader} {obstacle}. Leave it out.")
    decoded_bytes = _count_decoded_bytes(config, split)
    share = decoded_bytes / group.device.total_bytes()
    if config.loader == "resident" and share > _LARGEST_RESIDENT_SHARE:
        raise UsageError(
            f"--loader resident needs {decoded_bytes / 2**30:.1f} GB for the images, which is too "
            "much of the GPU's memory. Leave it out, or shrink them with --cache --cache-size 256."
        )
    if config.loader != "auto":
        return config.loader
    if may_be_resident and share <= _RESIDENT_SHARE:
        return "resident"
    return "cpu"


def open_loader(config: Config, group: ProcessGroup, split: Split, kind: str) -> Loader:
    """Return the loader of a training. `kind` is what `choose` has returned."""
    decoded = cache.open_cache(config, split) if config.cache else None
    if kind == "resident":
        source: Batches = ResidentBatches(config, split, decoded, group.device.place)
    elif kind == "nvjpeg":
        source = JpegBatches(config, split)
    else:
        source = Batches(config, split, decoded)
    return Loader(config, group, split, source)
