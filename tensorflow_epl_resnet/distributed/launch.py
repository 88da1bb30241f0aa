"""Loading TensorFlow, and starting several workers as `epl-launch` did."""

import logging
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from common import machine
from common.distributed import accelerators, supervisor
from common.distributed.cluster import Cluster, find_route
from common.errors import UsageError
from common.images.tuning.pretrained import fetch_pretrained
from common.logging import silence_output
from tensorflow_epl_resnet import FOLDER
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed import cuda, spawn


def is_launched() -> bool:
    return bool(os.environ.get("TF_CONFIG"))


def import_tensorflow() -> Any:
    if not (find_spec("tensorflow") and find_spec("keras")):
        raise UsageError(f"TensorFlow is missing: pip install -r {FOLDER / 'requirements.txt'}")
    if not os.environ.get("REPRISE_VERBOSE"):
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        logging.disable(logging.ERROR)
    cuda.preload_cusolver()
    with silence_output():
        import keras  # noqa: F401
        import tensorflow as tf

        tf.config.list_physical_devices()
    return tf


def build() -> accelerators.Build:
    return cuda.tensorflow_build(import_tensorflow().test.is_built_with_cuda())


def count_cards(_config: Config) -> int:
    return len(import_tensorflow().config.list_physical_devices("GPU"))


def select_device(config: Config) -> str:
    """Show TensorFlow this worker's GPU alone, or none, and return the device's name."""
    tf = import_tensorflow()
    place, neighbours = int(os.getenv("LOCAL_RANK", 0)), int(os.getenv("LOCAL_WORLD_SIZE", 1))
    cards = [] if config.device == "cpu" else tf.config.list_physical_devices("GPU")
    if cards:
        if neighbours > len(cards):
            raise UsageError(f"{neighbours} workers need a GPU each, and there are {len(cards)}.")
        tf.config.set_visible_devices(cards[place], "GPU")
        tf.config.experimental.set_memory_growth(cards[place], True)
        return (
            f"cuda ({tf.config.experimental.get_device_details(cards[place]).get('device_name')})"
        )
    if config.device == "cuda":
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(build())}")
    tf.config.set_visible_devices([], "GPU")
    named = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(named) if named.isdecimal() else max(1, machine.count_cores() // neighbours)
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    return "cpu"


def launch(
    config: Config,
    cluster: Cluster,
    argv: Sequence[str],
    script: str | None = None,
    variables: Mapping[str, str] | None = None,
) -> None:
    if config.pretrained:
        fetch_pretrained(config.pretrained)  # downloaded once, and with no time limit
    address, _ = find_route(cluster.master)
    command = spawn.command(address, cluster, [str(FOLDER / (script or "__main__.py")), *argv])
    environment = {**os.environ, **(variables or {})}
    supervisor.supervise(lambda _: command, environment, cluster, config.rank_timeout, config.out)
