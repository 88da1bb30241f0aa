"""The CUDA libraries that TensorFlow takes from NVIDIA's wheels."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

from common.distributed.accelerators import Build
from common.errors import RunError


def _find_in_wheels(pattern: str) -> list[Path]:
    """Return the files that match a pattern in the installed packages of NVIDIA's wheels."""
    return [file for folder in sys.path for file in Path(folder, "nvidia").glob(pattern)]


def preload_cusolver() -> None:
    """Load cuSOLVER from its wheel. TensorFlow 2.21 does not look there, and drops every GPU."""
    for file in _find_in_wheels("cusolver/lib/libcusolver.so.11")[:1]:
        with suppress(OSError):  # TensorFlow then finds no GPU, which is reported later
            ctypes.CDLL(str(file))


def describe_build(*, is_built_with_cuda: bool) -> Build:
    """Return which CUDA TensorFlow needs, and the likeliest cause if it finds no GPU."""
    if not is_built_with_cuda:
        cause = "this build has no CUDA. Install requirements-gpu.txt"
    elif not _find_in_wheels("cudnn/lib/libcudnn.so.*"):
        cause = "it finds no libraries of CUDA 12 and cuDNN. Install requirements-gpu.txt"
    else:
        cause = "a CUDA library does not load. REPRISE_VERBOSE=1 TF_CPP_MAX_VLOG_LEVEL=1 names it"
    cuda_major_version = 12
    return Build("TensorFlow", cuda_major_version, cause)


def read_total_memory(index: int) -> int:
    """Return the total memory in bytes of the GPU that TensorFlow lists at `index`.

    CUDA's driver is asked, since it numbers the devices as TensorFlow does, MIG slices included.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    gpu = ctypes.c_int()
    size = ctypes.c_size_t()
    status = driver.cuInit(0)  # each call returns 0 for success
    if status == 0:
        status = driver.cuDeviceGet(ctypes.byref(gpu), index)
    if status == 0:
        status = driver.cuDeviceTotalMem_v2(ctypes.byref(size), gpu)
    if status != 0:
        raise RunError(f"CUDA's driver cannot tell the memory of GPU {index} (error {status}).")
    return size.value
