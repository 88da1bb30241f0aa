"""The choice of an engine, and that each computes the same from an ONNX file."""

import shutil

import numpy as np
import onnxruntime
import pytest

from common.distributed import accelerators
from common.errors import UsageError
from tensorflow_vnet import Segmenter
from tensorflow_vnet.deploy import onnx_engine


def test_the_chosen_engine_agrees_with_onnxruntime_on_any_shape(trained):
    file = trained / "export" / onnx_engine.FILE
    chosen = onnx_engine.load(file, onnx_engine.choose("cpu", threads=1))
    reference = onnx_engine.load_in_onnxruntime(file)
    for shape in ((3, 20, 8, 12, 1), (1, 4, 16, 8, 1)):
        batch = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_allclose(chosen(batch), reference(batch), atol=1e-3)


def test_a_gpu_is_chosen_only_if_the_machine_and_the_runtime_have_one(monkeypatch):
    providers = ["CPUExecutionProvider"]
    gpus = [accelerators.Gpu("a GPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(accelerators, "list_gpus", lambda: gpus)
    assert onnx_engine.choose().device == "cpu"
    with pytest.raises(UsageError, match="onnxruntime-gpu"):
        onnx_engine.choose("cuda")
    providers.append("CUDAExecutionProvider")
    assert onnx_engine.choose().device == "cuda"
    assert onnx_engine.choose("cpu").device == "cpu"
    gpus.clear()
    assert onnx_engine.choose().device == "cpu"


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_that_does_not_start_is_not_replaced_by_the_cpu(trained):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime is built for CUDA")
    with pytest.raises(UsageError, match="cannot start on the GPU"):
        onnx_engine.load_in_onnxruntime(trained / "export" / onnx_engine.FILE, "cuda")


def test_a_segmenter_takes_a_number_of_threads(trained):
    assert " 3 " in Segmenter(trained, threads=3, device="cpu").engine
    for threads in (0, -1, 1.5):
        with pytest.raises(UsageError, match="number of threads"):
            Segmenter(trained, threads=threads)


def test_predict_uses_an_export_only_of_the_same_weights(run, trained, task_folder, tmp_path):
    line = f"predict {task_folder}/imagesTs --device cpu --checkpoint"
    engine = str(onnx_engine.choose("cpu"))
    assert engine in run(f"{line} {trained} --out exported")
    shutil.copytree(trained, tmp_path / "run")
    newest = max((tmp_path / "run" / "checkpoints").iterdir(), key=lambda path: int(path.name))
    shutil.rmtree(newest)
    assert engine not in run(f"{line} run --out earlier")
