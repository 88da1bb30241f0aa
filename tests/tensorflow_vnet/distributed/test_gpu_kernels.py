"""Each op of a step has a kernel for a GPU, for its types."""

from dataclasses import replace

import pytest
import tensorflow as tf

from tensorflow_vnet import arguments
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine.step import TrainStep
from tensorflow_vnet.modeling.networks import build_network
from tests.gpu_kernels import without_a_kernel
from tests.tensorflow_vnet.scans import labels_of

PLAN = {"widths": (4, 4, 8), "strides": ("222",) * 2, "kernels": ("333",) * 3, "smoothness": 0.1}
PLAN["spacing"] = (1, 1, 1)


@pytest.mark.release
@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("recipe", ["published", "fast", "auto"])
def test_the_step_of_one_of_two_ranks(recipe, amp, monkeypatch):
    # Without a GPU in sight, the step would have the CPU's convolutions.
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _kind: ["a GPU"])
    config = arguments.read(["train", "--recipe", recipe, "--data", "scans"])[1]
    config = replace(config, use_amp=amp, **(PLAN if recipe == "auto" else {}))
    step = TrainStep(config, ProcessGroup(size=2), build_network(config, 1, labels_of("a", "b")))
    batch = tf.TensorSpec([2, 32, 32, 32, 1]), tf.TensorSpec([2, 32, 32, 32], tf.uint8)
    missing, count = without_a_kernel(step._step, *batch, tf.TensorSpec([]))
    assert count > 500 and not missing
