"""Each op of a step has a kernel for a GPU, for its types."""

from dataclasses import replace

import pytest
import tensorflow as tf

from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.engine import strategies
from tensorflow_epl_resnet.parallel import gradients
from tensorflow_epl_resnet.parallel.collectives import Group
from tensorflow_epl_resnet.parallel.pipelines.links import Link
from tests.gpu_kernels import find_missing_kernels, trace_ops, without_a_kernel

SWITCHES = {
    "plain": {"optimizer": "sgd"},
    "accumulating": {"replicas": 4, "label_smoothing": 0.1},
    "float16": {"amp_level": "O1", "communication_fp16": True, "zero_level": "v1"},
    "split": {"split": True, "gradient_checkpoint_type": "auto"},
    "bfloat16": {"split": True, "amp_level": "O1", "amp_dtype": "bfloat16"},
}
ON_THE_HOST = {("Const", "string")}  # an assertion's message
PIPELINE_SWITCHES = {
    "float32": {"gradient_checkpoint_type": "auto"},
    "float16": {"amp_level": "O1"},
    "bfloat16": {"amp_level": "O1", "amp_dtype": "bfloat16"},
}


def become_worker(monkeypatch, index, count):
    """Make this process one of several workers. A trace needs none of the others."""
    parallel.init(parallel.Config({}))
    attributes = vars(Group(0, index, count, "")) | {"_subgroups": {}}
    for name, value in attributes.items():
        monkeypatch.setattr(parallel.Env.get().cluster, name, value, raising=False)
    monkeypatch.setattr(gradients, "set_to_weighted_sum", lambda *_: None)


@pytest.mark.release
@pytest.mark.parametrize("switches", SWITCHES)
def test_the_step_of_one_of_two_workers(monkeypatch, switches):
    become_worker(monkeypatch, 0, 2)
    config = replace(Config(model="resnet50", image_size=32), **SWITCHES[switches])
    trainer = strategies.build_trainer(config, 10, 100)
    labels = tf.TensorSpec([4], tf.int64)
    missing, count = without_a_kernel(trainer.step, tf.TensorSpec([4, 32, 32, 3], tf.uint8), labels)
    features = tf.TensorSpec([4, trainer.model.features])
    missing |= without_a_kernel(
        tf.function(trainer.loss.compute_top_k_and_losses), features, labels
    )[0]
    assert count > 1000 and missing <= ON_THE_HOST


@pytest.mark.release
@pytest.mark.parametrize("switches", PIPELINE_SWITCHES)
@pytest.mark.parametrize("stage", range(3))
def test_the_step_of_a_stage_in_one_of_two_pipelines(monkeypatch, stage, switches):
    become_worker(monkeypatch, stage, 6)
    monkeypatch.setattr(Link, "send", Link._send_and_wait)  # a trace sees no other thread
    config = Config(model="resnet8", image_size=32, pipeline_num_micro_batch=2)
    config = replace(config, auto_auto_parallel=True, pipeline_num_stages=3)
    trainer = strategies.build_trainer(replace(config, **PIPELINE_SWITCHES[switches]), 10, 100)

    @tf.function(autograph=False)
    def step_and_gather(pixels, labels):
        """Hold in one graph what a stage runs eagerly, and the functions that it calls."""
        loss = trainer.step(pixels, labels)
        return loss, [trainer._stage_weights._traced_broadcast(index) for index in range(3)]

    batch = tf.TensorSpec([4, 32, 32, 3], tf.uint8), tf.TensorSpec([4], tf.int64)
    nodes = trace_ops(step_and_gather, *batch)
    transfers = {"CollectiveBcastSendV2", "CollectiveBcastRecvV2", "CollectiveReduceV2"}
    assert {"Conv2DBackpropFilter", *transfers} <= {node.op for node in nodes}
    assert find_missing_kernels(nodes) <= ON_THE_HOST


@pytest.mark.release
def test_an_op_without_a_kernel_is_found():
    split = tf.function(lambda labels: tf.split(labels, 2))
    assert without_a_kernel(split, tf.TensorSpec([4], tf.int64))[0] == {("Split", "int64")}
