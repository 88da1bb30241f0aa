"""A training from scratch with the parts of timm's train.py, which its wheel does not include.

    python -m tools.peers.timm_scratch DATA OPTIMISER RATE EPOCHS

It has the network, the batch and the precision of FixRes's recipe fast, and its range of crops.
"""

import itertools
import sys
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch.nn.functional import cross_entropy

from common import machine

SIDE, BATCH = 64, 128


def _loader(folder: Path, **options: Any) -> Any:
    fixed: Any = {"color_jitter": 0, "num_workers": 1, "device": torch.device("cpu")}
    images = create_dataset("", str(folder))
    return create_loader(
        images, (3, SIDE, SIDE), BATCH, interpolation="bilinear", **fixed, **options
    )


def main(data: Path, name: str, rate: float, epochs: int) -> None:
    torch.manual_seed(0)
    loader = _loader(data / "train", is_training=True, scale=(0.36, 1))
    network: Any = timm.create_model(
        "resnet10t", num_classes=len(loader.dataset.reader.class_to_idx)
    )
    network.to(memory_format=torch.channels_last)
    optimizer, steps = create_optimizer_v2(network, name, rate, 0.05), epochs * len(loader)
    schedule = CosineLRScheduler(optimizer, steps, warmup_t=steps // 8, t_in_epochs=False)
    batches = itertools.chain.from_iterable(itertools.repeat(loader, epochs))

    def logits(images: torch.Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=machine.cpu_has("avx512_bf16")):
            return network(images.contiguous(memory_format=torch.channels_last)).float()

    for step, (images, labels) in enumerate(batches, start=1):
        schedule.step_update(step)
        optimizer.zero_grad()
        cross_entropy(logits(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
    network.eval()
    with torch.inference_mode():
        hits = [logits(images).argmax(1) == labels for images, labels in _loader(data / "val")]
    print(f"top1 {torch.cat(hits).float().mean():.4f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
