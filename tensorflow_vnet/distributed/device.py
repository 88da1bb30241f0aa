"""Starting TensorFlow: its variables, its threads and this rank's device."""

import logging
import os
from typing import Any, NamedTuple

from common import machine
from common.distributed import accelerators, kernel_cache
from common.errors import UsageError
from common.logging import silence_output
from tensorflow_vnet.distributed import cuda

_VARIABLES = {
    "TF_ENABLE_ONEDNN_OPTS": "1",  # off by default on some CPUs, where it triples the speed
    "NO_GCE_CHECK": "true",  # or it looks for a cloud's metadata server
    # The reference's, for GPUs.
    "TF_GPU_THREAD_MODE": "gpu_private",
    "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT": "1",
    "TF_ENABLE_WINOGRAD_NONFUSED": "1",
    "TF_SYNC_ON_FINISH": "0",
    "TF_AUTOTUNE_THRESHOLD": "2",
    "TF_DISABLE_NVTX_RANGES": "1",
    "CUDA_CACHE_DISABLE": "0",
    "HOROVOD_GPU_ALLREDUCE": "NCCL",
}
_TENSOR_CORE_CAPABILITY = (7, 0)  # Volta's
_SILENCE = {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE", "HOROVOD_LOG_LEVEL": "fatal"}


class Gpu(NamedTuple):
    memory: int  # in bytes: all of it, and not what is free, so that a plan can be repeated
    has_tensor_cores: bool


def load() -> Any:
    """Import and return TensorFlow, with our environment variables set.

    Call this before anything else imports it, since it reads those variables only then.
    """
    is_verbose = bool(os.environ.get("REPRISE_VERBOSE"))
    for name, value in (_VARIABLES if is_verbose else _VARIABLES | _SILENCE).items():
        os.environ.setdefault(name, value)
    kernel_cache.configure()
    cuda.preload_cusolver()
    with silence_output():
        import tensorflow as tf

        tf.config.list_physical_devices()
    if not is_verbose:
        tf.get_logger().setLevel(logging.CRITICAL)
        logging.getLogger("absl").setLevel(logging.CRITICAL)
    return tf


def describe_build() -> accelerators.Build:
    """Return which CUDA this TensorFlow needs, and the likeliest cause if it finds no GPU."""
    build = cuda.describe_build(is_built_with_cuda=load().test.is_built_with_cuda())
    if not machine.find_version("horovod"):
        return build
    cause = "beside Horovod it needs the machine's CUDA 12 and cuDNN 8. Put them on LD_LIBRARY_PATH"
    return build._replace(gpu_cause=cause)


def describe_gpu() -> Gpu | None:
    """Describe the GPU that `select_device` has chosen, if it chose one."""
    tf = load()
    visible = tf.config.get_visible_devices("GPU")
    if not visible:
        return None
    details = tf.config.experimental.get_device_details(visible[0])
    capability = details.get("compute_capability") or (0, 0)
    index = tf.config.list_physical_devices("GPU").index(visible[0])
    return Gpu(cuda.read_total_memory(index), capability >= _TENSOR_CORE_CAPABILITY)


def count_threads(local_size: int = 1) -> int:
    """Return OMP_NUM_THREADS, or else an equal share of the cores for `local_size` processes."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads):
        return int(threads)
    return max(1, machine.count_cores() // local_size)


def select_device(wanted: str, local_rank: int, local_size: int) -> str:
    """Show TensorFlow this rank's GPU alone, or none, and return the device's name.

    `wanted` is --device. The `local_size` ranks of this machine share its cores equally.
    """
    tf = load()
    tf.config.threading.set_intra_op_parallelism_threads(count_threads(local_size))
    gpus = [] if wanted == "cpu" else tf.config.list_physical_devices("GPU")
    if wanted == "cuda" and not gpus:
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(describe_build())}")
    if not gpus:
        tf.config.set_visible_devices([], "GPU")
        machine.keep_freed_memory()
        return "cpu"
    if max(local_rank + 1, local_size) > len(gpus):
        raise UsageError(f"{local_size} ranks need a GPU each, and there are {len(gpus)}.")
    tf.config.set_visible_devices(gpus[local_rank], "GPU")
    tf.config.experimental.set_memory_growth(gpus[local_rank], enable=True)
    details = tf.config.experimental.get_device_details(gpus[local_rank])
    return f"cuda ({details.get('device_name', 'unknown GPU')})"
