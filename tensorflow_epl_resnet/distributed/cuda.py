"""The CUDA libraries that TensorFlow takes from NVIDIA's wheels."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

from common.distributed.accelerators import Build

_CUDA_MAJOR_VERSION = 12


def _find_in_nvidia_wheels(pattern: str) -> list[Path]:
    return [file for folder in sys.path for file in Path(folder, "nvidia").glob(pattern)]


def preload_cusolver() -> None:
    """Load the cuSOLVER library from NVIDIA's wheel, if that is installed.

    TensorFlow 2.21 does not find it there by itself, and without it uses no GPU.
    """
    libraries = _find_in_nvidia_wheels("cusolver/lib/libcusolver.so.11")
    if libraries:
        with suppress(OSError):  # TensorFlow then finds no GPU, and that is reported
            ctypes.CDLL(str(libraries[0]))


def describe_build(*, is_built_with_cuda: bool) -> Build:
    """Describe the installed TensorFlow, with the likely cause in case it finds no GPU."""
    if not is_built_with_cuda:
        cause = "this build has no CUDA. Install requirements-gpu.txt"
    elif not _find_in_nvidia_wheels("cudnn/lib/libcudnn.so.*"):
        cause = "it finds no libraries of CUDA 12 and cuDNN. Install requirements-gpu.txt"
    else:
        cause = "a CUDA library does not load. REPRISE_VERBOSE=1 TF_CPP_MAX_VLOG_LEVEL=1 names it"
    return Build("TensorFlow", _CUDA_MAJOR_VERSION, cause)
