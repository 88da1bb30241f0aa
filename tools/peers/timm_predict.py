"""Classifying a folder of images with timm's ConvNeXt-T and loader, as its inference.py does."""

import argparse
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_dataset, create_loader

from tools.peers.timm_resnet import BACKBONE, BATCH_SIZE, run_network


@torch.inference_mode()
def predict(images: Path, size: int, classes: int, *, bfloat16: bool) -> None:
    """Print a class for each image. The head is untrained, which does not change the time."""
    network: Any = timm.create_model(BACKBONE, pretrained=True, num_classes=classes)
    network.eval().to(memory_format=torch.channels_last)
    loader = create_loader(
        create_dataset("", str(images)),
        (3, size, size),
        BATCH_SIZE,
        interpolation="bicubic",
        num_workers=1,
        device=torch.device("cpu"),
    )
    for batch, _labels in loader:
        for best_class in run_network(network, batch, bfloat16=bfloat16).argmax(1).tolist():
            print(f"class {best_class}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("size", type=int, help="side of the input, in pixels")
    parser.add_argument("classes", type=int)
    parser.add_argument("--bfloat16", action="store_true")
    predict(**vars(parser.parse_args()))
