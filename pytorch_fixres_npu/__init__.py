"""FixRes on PyTorch: train at one image size, then fine-tune for a larger one."""

import os
from pathlib import Path

import common  # noqa: F401  (it turns off the libraries' telemetry before they are imported)

APP = "pytorch_fixres_npu"
FOLDER = Path(__file__).resolve().parent
PACKAGES = ("torch", "torchvision", "timm", "torch-npu", "numpy", "pillow")

# Otherwise importing torch imports torch-npu, which raises beside a CUDA build.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
