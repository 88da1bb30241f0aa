"""Each op of a step has a kernel for a GPU, for its types."""

from dataclasses import replace

import pytest
import tensorflow as tf

from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.engine import strategies
from tensorflow_epl_resnet.parallel import gradients
from tensorflow_epl_resnet.parallel.collectives import Group
from tests.gpu_kernels import without_a_kernel

SWITCHES = {
    "plain": {"optimizer": "sgd"},
    "accumulating": {"replicas": 4, "label_smoothing": 0.1},
    "float16": {"amp_level": "O1", "communication_fp16": True, "zero_level": "v1"},
    "split": {"split": True, "gradient_checkpoint_type": "auto"},
    "bfloat16": {"split": True, "amp_level": "O1", "amp_dtype": "bfloat16"},
}
ON_THE_HOST = {("Const", "string")}  # an assertion's message


@pytest.mark.release
@pytest.mark.parametrize("switches", SWITCHES)
def test_the_step_of_one_of_two_workers(monkeypatch, switches):
    parallel.init(parallel.Config({}))
    for name, value in vars(Group(0, 0, 2, "")).items():  # a trace needs no second worker
        monkeypatch.setattr(parallel.Env.get().cluster, name, value, raising=False)
    monkeypatch.setattr(gradients, "set_to_weighted_sum", lambda *_: None)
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
def test_an_op_without_a_kernel_is_found():
    split = tf.function(lambda labels: tf.split(labels, 2))
    assert without_a_kernel(split, tf.TensorSpec([4], tf.int64))[0] == {("Split", "int64")}
