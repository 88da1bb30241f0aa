"""V-Net on TensorFlow: segment 3-D medical images."""

from pathlib import Path

APP = "tensorflow_vnet"
FOLDER = Path(__file__).resolve().parent
PACKAGES = ("tensorflow", "horovod", "numpy", "nibabel")
