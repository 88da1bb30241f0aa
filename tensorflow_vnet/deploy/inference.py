"""A trained network in TensorFlow: its manifest, its variables, and a predictor on it.

`whole_labels` are the labels of which a prediction keeps only the largest connected component.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from common.metrics import weights_sha256
from common.run.weights import start_manifest
from tensorflow_vnet import APP
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy import device_arrays, onnx_engine, original, stored_settings
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.predictor import Forward, Predictor
from tensorflow_vnet.modeling.networks import Network, build_network, choose_dtype
from tensorflow_vnet.modeling.vnet import VNet, get_weights


def build_manifest(
    config: Config, task: Task, network: Network, whole_labels: Sequence[int]
) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = start_manifest(APP, config, config.stored_network, config.stored_preprocessing)
    preprocessing = manifest["preprocessing"]
    preprocessing |= {"modalities": task.modalities, "orientation": "RAS"}
    if any(task.channel_words.values()):
        preprocessing["channel_words"] = dict(task.channel_words)
    if config.uses_patches:
        preprocessing["whole_labels"] = list(whole_labels) or None
        preprocessing["method"] = resampling.METHOD
    manifest["loss"] = config.loss
    manifest["weights_sha256"] = weights_sha256(get_weights(network))
    return manifest | task.labels.to_manifest()


def load_network(config: Config, source: Weights) -> Network:
    """Build the network that `config` describes, with the variables of `source`."""
    network = build_network(config, len(source.modalities), source.labels)
    # `original` means a checkpoint that NVIDIA's V-Net wrote.
    if source.record.original and isinstance(network, VNet):
        original.restore(network, Path(source.prefix))
        return network
    status = tf.train.Checkpoint(network=network).read(source.prefix)
    # A checkpoint's optimiser state is left unread, but each variable of the network must be found.
    status.expect_partial().assert_existing_objects_matched()
    return network


def compile_forward(network: Network, dtype: tf.DType, *, use_xla: bool = False) -> Forward:
    """Return the network's inference as a graph that computes in `dtype`."""

    def forward(batch: tf.Tensor) -> tf.Tensor:
        return network(tf.cast(batch, dtype))

    function: Forward = tf.function(
        forward, jit_compile=use_xla, autograph=False, reduce_retracing=True
    )
    return function


def _load_forward(config: Config, source: Weights, info: Callable[[str], None]) -> Forward:
    """Return the function from volumes to logits of one stored network.

    `info` prints a note if TensorFlow cannot run it.
    """
    if not source.has_variables:
        engine = onnx_engine.choose(config.device)
        info(f"{source.folder} holds ONNX alone, so it runs in float32, in {engine}.")
        return onnx_engine.load(source.file(".onnx"), engine)
    # The networks of an ensemble may differ, so each is built by its own stored settings.
    network = load_network(stored_settings.force_network(config, source), source)
    return compile_forward(network, choose_dtype(config), use_xla=config.use_xla)


def load_predictor(
    config: Config, sources: Sequence[Weights], info: Callable[[str], None]
) -> Predictor:
    """Return a predictor that averages the networks of `sources`."""
    networks = [_load_forward(config, source, info) for source in sources]
    first = sources[0]
    whole_labels = first.choose_whole_labels(config)
    is_in_tensorflow = all(source.has_variables for source in sources)
    device = device_arrays.find_device() if is_in_tensorflow else None
    return Predictor(config, first.labels, networks, whole_labels, device=device)


def to_os_error(error: tf.errors.OpError) -> OSError:
    """Return the cause of a failed write. TensorFlow's message is "FILE; CAUSE [OPERATOR]"."""
    cause = error.message.rpartition("; ")[2]
    return OSError(cause.partition(" [")[0])
