"""The speed of ResNet-50's training on a GPU with timm: compiled, channels-last, its own loader."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset

from common.images import generated

BATCH_SIZE = 256
_WARM_UP_STEPS = 80  # more than the loader prepares ahead, which would flatter it
_TIMED_STEPS = 192


def open_batches(data: Path) -> Iterator[Any]:
    """Yield batches on the GPU, with FixRes's augmentation and a loader process for each core."""
    images = create_dataset("", str(data / "train"))  # without a name, it reads class folders
    repeats = 2 * BATCH_SIZE * (_WARM_UP_STEPS + _TIMED_STEPS) // len(images)
    options: dict[str, Any] = {
        "is_training": True,
        "color_jitter": 0.3,
        "interpolation": "bilinear",
        "num_workers": len(os.sched_getaffinity(0)),
        "pin_memory": True,
    }
    one_long_epoch: Any = ConcatDataset([images] * repeats)
    loader = create_loader(one_long_epoch, (3, 224, 224), BATCH_SIZE, **options)
    images.transform = one_long_epoch.transform  # timm has set it on the outer data set
    yield from loader


def build_step(classes: int) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Return a training step in bfloat16, compiled into CUDA graphs."""
    torch.backends.cudnn.benchmark = True
    network: Any = timm.create_model("resnet50", num_classes=classes).cuda()
    network = network.to(memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(network, "momentum", lr=1e-3, weight_decay=1e-4, fused=True)
    compiled = torch.compile(network, mode="reduce-overhead")

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            logits = compiled(images.contiguous(memory_format=torch.channels_last))
            loss: Any = cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def measure(step: Callable[[torch.Tensor, torch.Tensor], None], batches: Iterator[Any]) -> float:
    """Return the images per second after a warm-up."""

    def take_steps(count: int) -> float:
        for _ in range(count):
            step(*next(batches))
        torch.cuda.synchronize()
        return time.perf_counter()

    start = take_steps(_WARM_UP_STEPS)
    return BATCH_SIZE * _TIMED_STEPS / (take_steps(_TIMED_STEPS) - start)


def main() -> None:
    data = Path("sample")  # in the scratch folder that `make benchmark` starts it in
    generated.write_sample(data, train=32, val=1, size=(500, 375))  # as FixRes's benchmark does
    batches = open_batches(data)
    step = build_step(classes=len(list((data / "train").iterdir())))
    print(f"both {measure(step, batches):.1f}", flush=True)
    print(f"model alone {measure(step, itertools.repeat(next(batches))):.1f}", flush=True)


if __name__ == "__main__":
    main()
