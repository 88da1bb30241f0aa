"""A trained network in TensorFlow: its manifest, its variables, and a predictor on it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from common.metrics import weights_sha256
from common.run.weights import start_manifest
from tensorflow_vnet import APP
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy import onnx_engine, original
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.predictor import Forward, Predictor
from tensorflow_vnet.modeling.networks import Network, build_network, compute_type
from tensorflow_vnet.modeling.vnet import VNet, weights_of


def describe(config: Config, found: Task, network: Network) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = start_manifest(APP, config, config.stored_network, config.stored_preprocessing)
    manifest["preprocessing"] |= {"modalities": found.modalities, "orientation": "RAS"}
    manifest["preprocessing"] |= {"method": resampling.METHOD} if config.uses_patches else {}
    manifest |= {"loss": config.loss, "weights_sha256": weights_sha256(weights_of(network))}
    return manifest | found.labels.to_manifest()


def network_of(config: Config, source: Weights) -> Network:
    network = build_network(config, len(source.modalities), source.labels)
    if source.manifest.stored.get("original") and isinstance(network, VNet):
        original.restore(network, Path(source.prefix))
        return network
    status = tf.train.Checkpoint(network=network).read(source.prefix)
    status.expect_partial().assert_existing_objects_matched()
    return network


def compiled(
    network: Network, amp: bool = False, xla: bool = False, dtype: tf.DType = tf.float32
) -> Forward:
    def forward(batch: tf.Tensor) -> tf.Tensor:
        return network(tf.cast(batch, tf.float16 if amp else dtype))

    function: Forward = tf.function(
        forward, jit_compile=xla, autograph=False, reduce_retracing=True
    )
    return function


def _forward(config: Config, source: Weights, info: Callable[[str], None]) -> Forward:
    if source.has_variables:
        return compiled(network_of(config, source), xla=config.use_xla, dtype=compute_type(config))
    info(f"{source.folder} holds ONNX alone, so onnxruntime runs it, in float32 on the CPU.")
    return onnx_engine.load(source.file(".onnx"))


def predictor(config: Config, sources: Sequence[Weights], info: Callable[[str], None]) -> Predictor:
    networks = [_forward(one.with_network(config), one, info) for one in sources]
    return Predictor(config, sources[0].labels, networks)
