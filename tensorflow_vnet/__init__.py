"""V-Net on TensorFlow: segment 3-D medical images."""

import sys
from pathlib import Path

from common.alias_hook import Aliases
from tensorflow_vnet.aliases import ALIASES

APP = "tensorflow_vnet"
FOLDER = Path(__file__).resolve().parent
PACKAGES = ("tensorflow", "horovod", "numpy", "nibabel")

sys.meta_path.insert(0, Aliases(__name__, ALIASES))
