"""What the app does for a GPU or an NPU, seen without one."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import mindspore as ms
import pytest

from common.errors import UsageError
from mindspore_slb import FOLDER
from mindspore_slb.config import Config
from mindspore_slb.deploy import exporting, graph_files
from mindspore_slb.deploy.saved_weights import SavedWeights
from mindspore_slb.distributed import devices
from mindspore_slb.engine import callbacks, train_step
from mindspore_slb.modeling import networks, slb
from tests.devices import nvidia_smi, stand_in
from tests.mindspore_slb.commands.test_training import TINY, create_training
from tests.mindspore_slb.epochs import train_the_rest


def test_a_gpu_sinks_single_steps_so_that_each_has_its_loss_and_its_heartbeat(
    group, sample, tmp_path, monkeypatch
):
    build = train_step.build_model
    sunk = []
    beats = []

    def build_for_a_cpu(*words):
        trainer = build(*words)
        usual = trainer.train

        def train(parts, batches, hooks, dataset_sink_mode, sink_size):
            sunk.append((parts, dataset_sink_mode, sink_size))
            usual(1, batches, hooks, dataset_sink_mode=False)

        trainer.train = train
        return trainer

    monkeypatch.setattr(train_step, "build_model", build_for_a_cpu)
    monkeypatch.setattr(callbacks, "watchdog", SimpleNamespace(heartbeat=lambda: beats.append(1)))
    run = create_training(replace(group, device="cuda"), sample, tmp_path, epochs=2, t_end_time=1.0)
    train_the_rest(run)
    assert sunk == [(8, True, 1)]
    assert len(beats) == 8 and len(run.progress.history) == 2


def test_cuda_11_is_found_by_its_compiler_and_the_loaders_error_is_shown(tmp_path):
    stand_in(tmp_path / "bin", "nvcc", "echo 'Cuda compilation tools, release 11.6, V11.6.1'")
    variables = {"PATH": nvidia_smi(tmp_path / "bin", "535.104.05", "8.0")}
    hidden = ("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    doctor = [sys.executable, FOLDER / "__main__.py", "doctor"]
    done = subprocess.run(doctor, env=environment | variables, capture_output=True, text=True)
    if "would run on cuda" in done.stdout:
        pytest.skip("the system's own CUDA 11 loads")
    assert done.returncode == 2
    assert "libmindspore_gpu.so.11.6" in done.stderr and "ascend" not in done.stderr
    assert f"Put {tmp_path}/lib64" in done.stderr


@pytest.mark.parametrize(
    ("capabilities", "device"), [(["5.2"], "cpu"), (["6.0"], "cuda"), (["5.2", "9.0"], "cuda")]
)
def test_a_gpu_without_kernels_is_not_used(tmp_path, monkeypatch, capabilities, device):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, "535.104.05", *capabilities))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(ms.device_context.gpu, "is_available", lambda: True)
    monkeypatch.setattr(ms.device_context.ascend, "is_available", lambda: False)
    assert devices.choose_device(Config(device="auto")) == device
    if device == "cpu":
        with pytest.raises(UsageError, match=r"capability is 5\.2, and CUDA 11 builds need 6\.0"):
            devices.choose_device(Config(device="cuda"))


def test_the_export_of_a_run_on_a_gpu_is_checked_by_a_child_on_the_cpu(tmp_path, monkeypatch):
    config = Config(**TINY)
    source = SavedWeights(tmp_path, slb.hard_weights(networks.build_for_training(config, 3)))
    monkeypatch.setattr(
        graph_files, "ms", SimpleNamespace(get_context=lambda _: "GPU", set_device=ms.set_device)
    )
    monkeypatch.setenv("MS_ROLE", "MS_WORKER")  # the child must not wait for other ranks
    exporting.export(config, source, list("abc"), tmp_path)  # here, it would find no ms.export
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".slb", ".mindir", ".onnx"}
