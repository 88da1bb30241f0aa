"""One tensor through timm/resnet50.a1_in1k, which ties the apps' networks to each other."""

from pathlib import Path

import numpy as np

PRETRAINED = "timm/resnet50.a1_in1k"


def tensor():
    ramp = np.arange(3 * 224 * 224).reshape(1, 3, 224, 224)
    return (np.sin(ramp / 37) + np.cos(ramp / 1009)).astype(np.float32)


def logits():
    """From torchvision's own ResNet-50. Two apps within 5e-4 of these are within 1e-3."""
    return np.loadtxt(Path(__file__).with_suffix(".txt")).reshape(1, 1000)
