"""Searching for Low-Bit Weights (SLB) on MindSpore, after Huawei's Golden Stick example."""

import os
from pathlib import Path

import common  # noqa: F401  (it turns off the libraries' telemetry before they are imported)

APP = "mindspore_slb"
FOLDER = Path(__file__).resolve().parent
PACKAGES = ("mindspore", "numpy", "pillow")

# With AVX-512, MindSpore's oneDNN falls back to convolutions that are up to 120 times slower.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
