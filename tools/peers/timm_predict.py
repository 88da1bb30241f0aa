"""Classifying a folder of images with timm's ConvNeXt-T and loader, as its inference.py does."""

import argparse
from pathlib import Path

import torch

from tools.peers.timm_resnet import BACKBONE, create_network, load_folder, run_network


@torch.inference_mode()
def predict(images: Path, size: int, classes: int, *, bfloat16: bool) -> None:
    """Print a class for each image. The head is untrained, which does not change the time."""
    network = create_network(BACKBONE, pretrained=True, num_classes=classes).eval()
    for batch, _labels in load_folder(images, size, interpolation="bicubic"):
        for best_class in run_network(network, batch, bfloat16=bfloat16).argmax(1).tolist():
            print(f"class {best_class}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("size", type=int, help="side of the input, in pixels")
    parser.add_argument("classes", type=int)
    parser.add_argument("--bfloat16", action="store_true")
    predict(**vars(parser.parse_args()))
