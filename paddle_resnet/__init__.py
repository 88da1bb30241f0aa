"""ResNet on PaddlePaddle, after NVIDIA's ResNet-50 v1.5."""

from pathlib import Path

import common  # noqa: F401  (it turns off the libraries' telemetry before they are imported)

APP = "paddle_resnet"
FOLDER = Path(__file__).resolve().parent
# A run's summary records the versions of those that are installed.
PACKAGES = (
    "paddlepaddle",
    "paddlepaddle-gpu",
    "nvidia-dali-cuda130",
    "nvidia-dali-cuda120",
    "numpy",
    "pillow",
)
