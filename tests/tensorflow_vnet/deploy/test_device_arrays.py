"""Windows that TensorFlow sums, as it does on a GPU, against those that NumPy sums."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from common.errors import RunError
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import device_arrays
from tensorflow_vnet.distributed import device
from tensorflow_vnet.imaging import windows
from tensorflow_vnet.imaging.predictor import Device, Predictor
from tests.gpu_kernels import find_missing_kernels, record_eager_ops
from tests.tensorflow_vnet.scans import labels_of

WINDOW = (8, 6, 4)
CONFIG = Config(fit="patch", input_shape=WINDOW, batch_size=2, mirror=True, twins=(1, 2))
LABELS = labels_of("left", "right")
REGIONS = replace(LABELS, order=(1, 2))
ROOMY = Device(device_arrays.DeviceArrays(), max_sum_bytes=2**30)


def draw_scan(shape):
    """Noise with one bright spot and a blank end, so that some windows are spared."""
    scan = np.random.default_rng(0).uniform(-1, 0, (*shape, 1)).astype(np.float32)
    scan[-9:] = -1
    scan[1:3, 1:3, :2] = 2
    return scan


def build_predictor(labels, batch_sizes):
    """Return an ensemble of two, whose logits depend on a voxel's window and its place in that."""
    slopes = np.array([0, 6, 4], np.float32)[-labels.outputs :]
    biases = np.array([0, -8, -9], np.float32)[-labels.outputs :]
    ramp = np.linspace(0, 0.5, WINDOW[0], dtype=np.float32)[:, None, None, None]

    def forward(batch):
        batch_sizes.append(len(batch))
        shifted = batch + ramp + 0.1 * batch.mean((1, 2, 3), keepdims=True)
        return tf.constant(shifted * slopes + biases)

    return Predictor(CONFIG, labels, [forward, lambda batch: forward(batch) * 2])


@pytest.mark.parametrize("labels", [LABELS, REGIONS], ids=["softmax", "regions"])
@pytest.mark.parametrize("shape", [(37, 13, 7), (17, 3, 9), (11, 6, 4)], ids=str)
def test_the_device_runs_the_same_windows_and_gets_the_same_logits(labels, shape):
    scan = draw_scan(shape)
    host_batches = []
    device_batches = []
    expected = build_predictor(labels, host_batches).compute_window_logits(scan)
    predictor = replace(build_predictor(labels, device_batches), device=ROOMY)
    np.testing.assert_allclose(predictor.compute_window_logits(scan), expected, atol=1e-4)
    assert device_batches == host_batches


def test_each_voxels_logits_reach_the_host_once(monkeypatch):
    sizes = []
    to_numpy = np.asarray

    def record(values, *arguments, **options):
        if tf.is_tensor(values) and values.dtype == tf.float32:
            sizes.append(values.shape.num_elements())
        return to_numpy(values, *arguments, **options)

    monkeypatch.setattr(np, "asarray", record)
    predictor = replace(build_predictor(LABELS, []), device=ROOMY)
    logits = predictor.compute_window_logits(draw_scan((20, 13, 7)))
    assert sum(sizes) == logits.size


def test_the_host_sums_a_scan_for_which_the_device_has_no_room():
    scan = draw_scan((20, 6, 4))
    needed_bytes = 16 * 6 * 4 * (3 + 1) * 4  # two windows' planes, three outputs and the weights
    assert windows.count_sum_bytes(scan.shape, WINDOW, LABELS.outputs) == needed_bytes
    for room, is_on_device in ((needed_bytes, True), (needed_bytes - 1, False)):
        predictor = replace(build_predictor(LABELS, []), device=ROOMY._replace(max_sum_bytes=room))
        nodes = record_eager_ops(predictor.compute_window_logits, scan)
        assert any(node.op == "ResourceScatterAdd" for node in nodes) == is_on_device


def test_logits_that_are_not_finite_stop_the_prediction():
    predictor = Predictor(CONFIG, LABELS, [lambda batch: batch * np.nan], device=ROOMY)
    with pytest.raises(RunError, match="not finite"):
        predictor.compute_window_logits(draw_scan(WINDOW))


def test_a_gpu_sums_windows_only_after_it_has_passed_a_check(monkeypatch, capsys):
    find_device = device_arrays.find_device.__wrapped__  # without its cache
    monkeypatch.setattr(device, "describe_gpu", lambda: None)
    assert find_device() is None
    monkeypatch.setattr(device, "describe_gpu", lambda: device.Gpu(2**34, has_tensor_cores=True))
    assert find_device().max_sum_bytes == 2**31
    assert not capsys.readouterr().err
    monkeypatch.setattr(tf, "pad", partial(tf.pad, constant_values=1))  # a faulty kernel
    assert find_device() is None
    assert "the host sums them" in capsys.readouterr().err


@pytest.mark.parametrize("labels", [LABELS, REGIONS], ids=["softmax", "regions"])
def test_each_op_has_a_kernel_for_a_gpu(labels):
    predictor = replace(build_predictor(labels, []), device=ROOMY)
    # A single window runs in this thread, whose ops alone are seen.
    scan = np.random.default_rng(0).uniform(1, 2, (*WINDOW, 1)).astype(np.float32)
    nodes = record_eager_ops(predictor.compute_window_logits, scan)
    assert len(nodes) > 40 and not find_missing_kernels(nodes)
