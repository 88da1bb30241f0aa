"""What the app does for a GPU, seen without one."""

import os

import paddle
import pytest

from common import settings
from common.distributed import supervisor
from common.distributed.cluster import Cluster
from common.errors import UsageError
from common.run import resuming
from paddle_resnet import arguments, resolve
from paddle_resnet.commands import self_test
from paddle_resnet.config import Config
from paddle_resnet.distributed import devices, launch
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import backends
from tests.devices import nvidia_smi


def test_another_cudas_headers_reach_neither_a_rank_nor_this_process(monkeypatch):
    given = {}
    monkeypatch.setattr(supervisor, "supervise", lambda _, variables, *__: given.update(variables))
    monkeypatch.setenv("CUDA_PATH", "/opt/cuda-11")
    launch.launch(Config(device="cpu", nproc=2), Cluster(2, 1, 0, None), [], reference=False)
    assert "PATH" in given and "CUDA_PATH" not in given
    monkeypatch.setenv("CUDA_PATH", "/opt/cuda-11")
    devices.import_paddle(Config(device="cpu"))
    assert "CUDA_PATH" not in os.environ


def pretend_gpus(monkeypatch, cuda, *capabilities):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda", lambda: cuda)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(
        paddle.device.cuda, "get_device_capability", lambda gpu=0: capabilities[gpu]
    )


@pytest.mark.parametrize("capability", [(6, 0), (6, 1), (7, 0), (8, 6)])
def test_amp_is_refused_just_where_paddle_would_stay_in_float32(monkeypatch, capability):
    from paddle.amp.auto_cast import _is_gpu_float16_supported

    pretend_gpus(monkeypatch, "12.6", capability)
    assert devices.choose_device(Config()) == "cuda"
    if _is_gpu_float16_supported():
        assert devices.choose_device(Config(amp=True)) == "cuda"
    else:
        with pytest.raises(UsageError, match="--amp needs Volta"):
            devices.choose_device(Config(amp=True))


def test_a_run_that_began_with_amp_resumes_unfused_before_volta(tiny, tmp_path, monkeypatch):
    train = f"train {tiny} --data-layout NHWC --out {tmp_path}".split()
    config = arguments.read([*train, "--amp", "--device", "cuda"]).config
    pretend_gpus(monkeypatch, "12.6", (6, 1))
    with pytest.raises(UsageError, match="--amp needs Volta"):
        devices.choose_device(config)

    saved = settings.to_dict(config)
    monkeypatch.setattr(resuming, "read_saved_settings", lambda *_: saved)
    assert devices.choose_device(config) == "cuda"
    resumed = resolve.resolve_training(config, ProcessGroup(gpu=0)).config
    assert resumed.amp
    assert backends.choose(resumed) == "static"


def test_amp_is_checked_on_each_gpu_in_use(monkeypatch):
    pretend_gpus(monkeypatch, "12.6", (8, 0), (6, 1))
    assert devices.choose_device(Config(amp=True)) == "cuda"
    with pytest.raises(UsageError, match=r"GPU 1, whose compute capability is 6\.1"):
        devices.choose_device(Config(amp=True, nproc=2))


@pytest.mark.parametrize(
    ("capabilities", "is_skipped"), [(["6.1"], True), (["7.0"], False), (["6.1", "8.0"], False)]
)
def test_the_self_test_skips_amp_before_volta(tmp_path, monkeypatch, capabilities, is_skipped):
    plans = []
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, "535.104.05", *capabilities))
    monkeypatch.setattr(self_test.self_test, "run", lambda plan, _: plans.append(plan))
    self_test.run([])
    reasons = {switch.name: switch.skip_reason for switch in plans[0].switches}
    assert bool(reasons["amp"]) == bool(reasons["pure-fp16"]) == is_skipped
    assert not reasons["defaults"]


def test_a_v100_is_not_chosen_by_the_cuda_13_build(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, "580.65.06", "7.0"))
    pretend_gpus(monkeypatch, "13.0", (7, 0))
    assert devices.choose_device(Config()) == "cpu"
    with pytest.raises(UsageError, match="requirements-cu126"):
        devices.choose_device(Config(device="cuda"))
