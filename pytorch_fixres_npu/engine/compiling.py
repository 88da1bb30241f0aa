"""Spending time at the start for quicker steps, where the steps repay it.

torch.compile takes about a minute for each size of the crops, and cuDNN's search for its quickest
kernels some seconds.
"""

import math
from collections import Counter

import torch

from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import sampler
from pytorch_fixres_npu.distributed import toolchain
from pytorch_fixres_npu.distributed.process_group import ProcessGroup

# These are ResNet-50's on an H100. A slower GPU or a larger network gains more.
_SECONDS_TO_COMPILE = 70  # for each size of the crops
_SECONDS_SAVED_BY_STEP = 0.005  # at least, since a CUDA graph replaces hundreds of launches
_SECONDS_SAVED_BY_PIXEL = 1e-4 / 224**2


def _would_repay(config: Config, group: ProcessGroup, image_count: int) -> bool:
    """Return whether compiled steps would save more time than it takes to compile them."""
    micro_batches = (config.replicas or group.size) // group.size
    batches_per_epoch = micro_batches * sampler.count_steps(config, image_count)
    gain = 0.0
    for side, epochs in Counter(map(config.crop_side, config.gradient_epochs)).items():
        pixels = config.batch_size * math.prod(config.compute_input_shape(side))
        saved_by_batch = max(_SECONDS_SAVED_BY_STEP, _SECONDS_SAVED_BY_PIXEL * pixels)
        gain += epochs * batches_per_epoch * saved_by_batch - _SECONDS_TO_COMPILE
    return gain > 0


def prepare(config: Config, group: ProcessGroup, image_count: int | None = None) -> bool:
    """Turn cuDNN's search on for a long training, and return whether to compile its step.

    The training is on that many images. Without a count, it is endless.
    """
    is_long = image_count is None or _would_repay(config, group, image_count)
    torch.backends.cudnn.benchmark = is_long
    if config.compile is not None:
        return config.compile
    if not (is_long and group.device.gains_by_compiling()):
        return False
    problems = toolchain.find_problems(group.device.kind)
    for problem in problems:
        group.info(f"The step is not compiled, so it is slower: {problem}")
    return not problems
