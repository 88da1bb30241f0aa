"""What the app does for a GPU, seen without one."""

import pytest
import tensorflow as tf

from tensorflow_vnet.distributed import process_group
from tests import tensorflow_wheels


@pytest.mark.slow
def test_cusolver_is_loaded_for_tensorflow(tmp_path):
    tensorflow_wheels.check_preload(
        tmp_path, "from tensorflow_vnet.distributed.device import load; load()"
    )


@pytest.mark.parametrize(("device", "way"), [("cpu", "RING"), ("cuda (A100)", "NCCL")])
def test_gpus_sum_through_nccl(monkeypatch, device, way):
    asked = []

    def all_reduce(_context, _operation, value, options):
        asked.append(options.implementation.name)
        return value

    monkeypatch.setattr(tf.distribute.ReplicaContext, "all_reduce", all_reduce)
    process_group.build_all_reduce(tf.distribute.OneDeviceStrategy("CPU"), device)(tf.ones(2))
    assert asked == [way]
