"""Starting TensorFlow: its variables, its threads and this rank's device."""

import logging
import os
from typing import Any, NamedTuple

from common import machine
from common.distributed import accelerators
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
_SILENCE = {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE", "HOROVOD_LOG_LEVEL": "fatal"}


class Gpu(NamedTuple):
    memory: int  # in bytes: all of it, and not what is free, so that a plan can be repeated
    has_tensor_cores: bool


def load() -> Any:
    """Call this before anything imports TensorFlow, which reads its variables only then."""
    is_verbose = bool(os.environ.get("REPRISE_VERBOSE"))
    for name, value in (_VARIABLES if is_verbose else _VARIABLES | _SILENCE).items():
        os.environ.setdefault(name, value)
    cuda.preload_cusolver()
    with silence_output():
        import tensorflow as tf

        tf.config.list_physical_devices()
    if not is_verbose:
        tf.get_logger().setLevel(logging.CRITICAL)
        logging.getLogger("absl").setLevel(logging.CRITICAL)
    return tf


def build() -> accelerators.Build:
    found = cuda.tensorflow_build(load().test.is_built_with_cuda())
    cause = "beside Horovod it needs the machine's CUDA 12 and cuDNN 8. Put them on LD_LIBRARY_PATH"
    return found._replace(gpu_cause=cause) if machine.find_version("horovod") else found


def select_device(wanted: str, local_rank: int, neighbours: int) -> str:
    """Show TensorFlow this rank's GPU alone, or none, and return the device's name."""
    tf = load()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    share = int(threads) if threads.isdecimal() else max(1, machine.count_cores() // neighbours)
    tf.config.threading.set_intra_op_parallelism_threads(share)
    cards = [] if wanted == "cpu" else tf.config.list_physical_devices("GPU")
    if wanted == "cuda" and not cards:
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(build())}")
    if not cards:
        tf.config.set_visible_devices([], "GPU")
        machine.keep_freed_memory()
        return "cpu"
    if max(local_rank + 1, neighbours) > len(cards):
        raise UsageError(f"{neighbours} ranks need a GPU each, and there are {len(cards)}.")
    tf.config.set_visible_devices(cards[local_rank], "GPU")
    tf.config.experimental.set_memory_growth(cards[local_rank], True)
    details = tf.config.experimental.get_device_details(cards[local_rank])
    return f"cuda ({details.get('device_name', 'unknown card')})"


def own_gpu() -> Gpu | None:
    """Describe the GPU that `select_device` has chosen, if it chose one."""
    tf = load()
    for card in tf.config.get_visible_devices("GPU"):
        capability = tf.config.experimental.get_device_details(card).get("compute_capability")
        index = tf.config.list_physical_devices("GPU").index(card)
        return Gpu(cuda.total_memory(index), (capability or (0, 0)) >= (7, 0))
    return None
