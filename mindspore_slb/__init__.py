"""Searching for Low-Bit Weights (SLB) on MindSpore, after Huawei's Golden Stick example."""

from pathlib import Path

import common  # noqa: F401  (it turns off the libraries' telemetry before they are imported)

APP = "mindspore_slb"
FOLDER = Path(__file__).resolve().parent
PACKAGES = ("mindspore", "numpy", "pillow")
