"""Fine-tuning all of a pretrained network with timm's parts, with a score after each epoch.

It follows the usual recipe for ConvNeXt: AdamW with a warm-up and a cosine schedule, stochastic
depth and label smoothing. Crops are as large as can be, so that none loses a defect.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import timm
import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch.nn.functional import cross_entropy

from tools.peers.timm_resnet import BACKBONE, load_folder, run_network

WEIGHT_DECAY = 0.05
DROP_PATH_RATE = 0.1
LABEL_SMOOTHING = 0.1
LARGEST_GRADIENT_NORM = 1.0
WARMUP_EPOCHS = 0.5


@torch.inference_mode()
def _measure_top1(network: Any, loader: Any, *, bfloat16: bool) -> float:
    network.eval()
    is_right = [
        run_network(network, images, bfloat16=bfloat16).argmax(1) == labels
        for images, labels in loader
    ]
    return float(torch.cat(is_right).float().mean())


def fine_tune(flags: argparse.Namespace) -> None:
    """Train on train/, and print top-1 on val/ after each epoch.

    Each line also has the seconds that scoring the earlier epochs took. They are not counted
    against timm, since someone who knew the right number of epochs would score only once.
    """
    train_loader = load_folder(
        flags.data / "train",
        flags.size,
        interpolation="bicubic",
        is_training=True,
        scale=(1, 1),
        vflip=0.5 if flags.flip_vertical else 0,
    )
    val_loader = load_folder(flags.data / "val", flags.size, interpolation="bicubic", crop_pct=1)
    classes = len(train_loader.dataset.reader.class_to_idx)
    network: Any = timm.create_model(
        BACKBONE, pretrained=True, num_classes=classes, drop_path_rate=DROP_PATH_RATE
    )
    network.to(memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(network, "adamw", flags.lr, WEIGHT_DECAY, fused=True)
    schedule = CosineLRScheduler(
        optimizer,
        flags.epochs * len(train_loader),
        warmup_t=round(WARMUP_EPOCHS * len(train_loader)),
        t_in_epochs=False,
    )

    step = 0
    scoring_seconds = 0.0
    for _ in range(flags.epochs):
        network.train()
        for images, labels in train_loader:
            step += 1
            schedule.step_update(step)
            optimizer.zero_grad()
            logits = run_network(network, images, bfloat16=flags.bfloat16)
            cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), LARGEST_GRADIENT_NORM)
            optimizer.step()
        started = time.perf_counter()
        top1 = _measure_top1(network, val_loader, bfloat16=flags.bfloat16)
        print(f"top1 {top1:.4f} uncounted {scoring_seconds:.2f}", flush=True)
        scoring_seconds += time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", type=int, default=224, help="side of the input, in pixels")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--flip-vertical", action="store_true")
    parser.add_argument("--bfloat16", action="store_true")
    torch.manual_seed(0)
    fine_tune(parser.parse_args())


if __name__ == "__main__":
    main()
