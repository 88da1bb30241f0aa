"""Searching for Low-Bit Weights (SLB) on MindSpore, after Huawei's Golden Stick example."""

import os
import sys
from pathlib import Path

from common.alias_hook import Aliases
from mindspore_slb.aliases import ALIASES

APP = "mindspore_slb"
FOLDER = Path(__file__).resolve().parent
PACKAGES = ("mindspore", "numpy", "pillow")

# With AVX-512, MindSpore's oneDNN falls back to convolutions that are up to 120 times slower.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

sys.meta_path.insert(0, Aliases(__name__, ALIASES))
