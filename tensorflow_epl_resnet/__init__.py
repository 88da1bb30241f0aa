"""ResNet under the strategies of Alibaba's Easy Parallel Library, on TensorFlow 2."""

import os
from pathlib import Path

import common  # noqa: F401  (it turns off the libraries' telemetry before they are imported)

APP = "tensorflow_epl_resnet"
FOLDER = Path(__file__).resolve().parent
PACKAGES = ("tensorflow", "keras", "numpy", "pillow")

# TensorFlow and Keras read these when they are imported.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on some CPUs, and much faster
os.environ.setdefault("NO_GCE_CHECK", "true")  # or it looks for a cloud's metadata server
os.environ["KERAS_BACKEND"] = "tensorflow"
