"""The CUDA libraries that TensorFlow takes from NVIDIA's wheels."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

from common.distributed.accelerators import Build
from common.errors import RunError


def _in_wheels(pattern: str) -> list[Path]:
    return [file for folder in sys.path for file in Path(folder, "nvidia").glob(pattern)]


def preload_cusolver() -> None:
    """TensorFlow 2.21 does not search that wheel's folder, and without it drops every GPU."""
    for file in _in_wheels("cusolver/lib/libcusolver.so.11")[:1]:
        with suppress(OSError):  # TensorFlow then finds no GPU, which `unused` reports
            ctypes.CDLL(str(file))


def tensorflow_build(is_built_with_cuda: bool) -> Build:
    if not is_built_with_cuda:
        cause = "this build has no CUDA. Install requirements-gpu.txt"
    elif not _in_wheels("cudnn/lib/libcudnn.so.*"):
        cause = "it finds no libraries of CUDA 12 and cuDNN. Install requirements-gpu.txt"
    else:
        cause = "a CUDA library does not load. REPRISE_VERBOSE=1 TF_CPP_MAX_VLOG_LEVEL=1 names it"
    return Build("TensorFlow", 12, cause)


def total_memory(index: int) -> int:
    """Return a GPU's bytes. The driver counts devices as TensorFlow does, MIG slices too."""
    driver, card, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_size_t()
    status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(card), index)
    if status := status or driver.cuDeviceTotalMem_v2(ctypes.byref(size), card):
        raise RunError(f"CUDA's driver cannot tell the memory of GPU {index} (error {status}).")
    return size.value
