"""ResNet on PaddlePaddle, after NVIDIA's ResNet-50 v1.5."""

import sys
from pathlib import Path

from common.alias_hook import Aliases
from paddle_resnet.aliases import ALIASES

APP = "paddle_resnet"
FOLDER = Path(__file__).resolve().parent
PACKAGES = (
    *("paddlepaddle", "paddlepaddle-gpu", "nvidia-dali-cuda130", "nvidia-dali-cuda120"),
    *("numpy", "pillow"),
)

sys.meta_path.insert(0, Aliases(__name__, ALIASES))
