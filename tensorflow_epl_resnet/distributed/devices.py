"""Loading TensorFlow, and choosing the device that it uses."""

import logging
import os
from importlib.util import find_spec
from typing import Any

from common import machine
from common.distributed import accelerators, kernel_cache
from common.errors import UsageError
from common.logging import silence_output
from tensorflow_epl_resnet import FOLDER
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed import cuda


def import_tensorflow() -> Any:
    """Import and return TensorFlow, with its own messages hidden unless REPRISE_VERBOSE is set."""
    if not (find_spec("tensorflow") and find_spec("keras")):
        raise UsageError(f"TensorFlow is missing: pip install -r {FOLDER / 'requirements.txt'}")
    if not os.environ.get("REPRISE_VERBOSE"):
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        logging.disable(logging.ERROR)
    kernel_cache.configure()
    cuda.preload_cusolver()
    with silence_output():
        import keras  # noqa: F401
        import tensorflow as tf

        tf.config.list_physical_devices()  # the first search for devices prints, too
    return tf


def describe_build() -> accelerators.Build:
    tf = import_tensorflow()
    return cuda.describe_build(is_built_with_cuda=tf.test.is_built_with_cuda())


def count_gpus(_config: Config) -> int:
    """Return the number of visible GPUs. It is a callback, whose caller passes a config."""
    return len(import_tensorflow().config.list_physical_devices("GPU"))


def select_device(config: Config) -> str:
    """Choose this worker's device, and return its name: "cpu", or "cuda" with the GPU's model.

    All other GPUs are hidden from TensorFlow. On a CPU, the number of threads is set too.
    """
    tf = import_tensorflow()
    local_rank = int(os.getenv("LOCAL_RANK", 0))
    local_workers = int(os.getenv("LOCAL_WORLD_SIZE", 1))

    gpus = [] if config.device == "cpu" else tf.config.list_physical_devices("GPU")
    if gpus:
        if local_workers > len(gpus):
            raise UsageError(f"{local_workers} workers need a GPU each, and there are {len(gpus)}.")
        gpu = gpus[local_rank]
        tf.config.set_visible_devices(gpu, "GPU")
        tf.config.experimental.set_memory_growth(gpu, enable=True)
        gpu_name = tf.config.experimental.get_device_details(gpu).get("device_name")
        return f"cuda ({gpu_name})"
    if config.device == "cuda":
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(describe_build())}")

    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(_choose_thread_count(local_workers))
    return "cpu"


def _choose_thread_count(local_workers: int) -> int:
    """Return OMP_NUM_THREADS, or else this worker's share of the machine's cores."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal():
        return int(requested)
    return max(1, machine.count_cores() // local_workers)
