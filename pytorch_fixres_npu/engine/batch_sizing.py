"""A batch size that suits an accelerator: large enough to keep it busy, and within its memory."""

import numpy as np
import torch
from torch import nn

from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.process_group import ProcessGroup

_SHARE_FOR_ACTIVATIONS = 0.5  # of the device's memory; the rest is for weights, images and cuDNN
_SMALLEST_BATCH = 2  # batch normalisation needs that many
_FEWEST_STEPS = 1000  # with fewer, a larger batch costs accuracy


def measure_bytes_per_image(config: Config, group: ProcessGroup, network: nn.Module) -> int:
    """Return the memory that a forward pass keeps for the backward one, for each further image."""
    device = group.device
    dtype = device.dtype(config)
    sizes: dict[int, int] = {}  # by address, since several operations may keep the same tensor

    def record(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()  # or it would keep its own graph alive for good

    totals = []
    network.eval()  # so that no statistic changes and no random number is drawn
    for count in (1, 2):
        sizes.clear()
        images = torch.zeros(count, 3, *config.test_transform.shape, device=device.place)
        autocast = torch.autocast(device.kind, dtype, enabled=dtype != torch.float32)
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor), autocast:
            network(images.requires_grad_())
        totals.append(sum(sizes.values()))
    return totals[1] - totals[0]


def fit_to_memory(config: Config, group: ProcessGroup, network: nn.Module, batch_size: int) -> int:
    """Halve a batch size until it fits into each rank's accelerator. Every rank must call this."""
    # Each rank fills in its own entry, so the sum gathers them all.
    memories = np.zeros(group.size)
    memories[group.rank] = group.device.total_bytes()
    room = _SHARE_FOR_ACTIVATIONS * group.all_reduce_sum(memories).min()
    bytes_per_image = measure_bytes_per_image(config, group, network)
    while batch_size * bytes_per_image > room and batch_size // 2 >= _SMALLEST_BATCH:
        batch_size //= 2
    return batch_size


def grow(batch_size: int, largest: int, steps: int) -> int:
    """Double a batch size up to `largest`, while a training of that many `steps` keeps enough."""
    while 2 * batch_size <= largest and steps // 2 >= _FEWEST_STEPS:
        batch_size *= 2
        steps //= 2
    return batch_size
