"""A training from scratch with the parts of timm's train.py, which its wheel does not include.

    python -m tools.peers.timm_scratch DATA OPTIMISER RATE EPOCHS

It has the network, the batch and the precision of FixRes's recipe fast, and its range of crops.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2, muon
from timm.scheduler import CosineLRScheduler
from torch.nn.functional import cross_entropy

from common import machine
from pytorch_fixres_npu.engine.scores import calibration_error

INPUT_SHAPE = (3, 64, 64)
BATCH_SIZE = 128
CROP_AREAS = (0.36, 1)  # the smallest and the largest, as fractions of the image


def _create_loader(folder: Path, **options: Any) -> Any:
    return create_loader(
        create_dataset("", str(folder)),  # without a name, it reads class folders
        INPUT_SHAPE,
        BATCH_SIZE,
        interpolation="bilinear",
        color_jitter=0,
        num_workers=1,
        device=torch.device("cpu"),
        **options,
    )


def _compute_logits(network: Any, images: torch.Tensor) -> Any:
    with torch.autocast("cpu", torch.bfloat16, enabled=machine.cpu_has("avx512_bf16")):
        return network(images.contiguous(memory_format=torch.channels_last)).float()


def main(data: Path, optimizer_name: str, learning_rate: float, epochs: int) -> None:
    """Train on train/, and print the top-1 and the calibration error on val/."""
    if not machine.cpu_has("avx512_bf16"):
        # timm's Muon always computes in bfloat16, which such a CPU can only emulate.
        in_float32 = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
        muon.zeropower_via_newtonschulz = in_float32
    torch.manual_seed(0)
    loader = _create_loader(data / "train", is_training=True, scale=CROP_AREAS)
    classes = len(loader.dataset.reader.class_to_idx)
    network: Any = timm.create_model("resnet10t", num_classes=classes)
    network.to(memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(network, optimizer_name, learning_rate, weight_decay=0.05)
    total_steps = epochs * len(loader)
    schedule = CosineLRScheduler(
        optimizer, total_steps, warmup_t=total_steps // 8, t_in_epochs=False
    )

    step = 0
    for _ in range(epochs):
        for images, labels in loader:
            step += 1
            schedule.step_update(step)
            optimizer.zero_grad()
            loss = cross_entropy(_compute_logits(network, images), labels, label_smoothing=0.1)
            loss.backward()
            optimizer.step()

    network.eval()
    hits = []
    confidences = []
    with torch.inference_mode():
        for images, labels in _create_loader(data / "val"):
            best = _compute_logits(network, images).softmax(1).max(1)
            hits.append(best.indices == labels)
            confidences.append(best.values)
    is_right = torch.cat(hits).numpy()
    print(f"top1 {is_right.mean():.4f}", flush=True)
    print(f"calibration_error {calibration_error(torch.cat(confidences).numpy(), is_right):.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
