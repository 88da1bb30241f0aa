"""The MindIR and the float ONNX file, which MindSpore writes. Each is read back and checked."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn
from numpy.typing import NDArray

from common.logging import silence_output
from common.run import exports
from common.scratch import scratch_folder
from mindspore_slb.config import Config
from mindspore_slb.distributed import framework
from mindspore_slb.modeling import networks
from mindspore_slb.packed.structure import Arrays

SUFFIXES = {"MINDIR": ".mindir", "ONNX": ".onnx"}  # by --file-format
_TOLERANCE = 1e-3  # of the largest logit
# With 8-bit activations, another runtime's last bit can move a value by a whole step.
_TOLERANCE_WITH_A8 = 5e-2


def write_graphs(config: Config, weights: Arrays, folder: Path) -> None:
    """Write the MindIR and the float ONNX file into `folder`, and check their outputs.

    That is done on the CPU, in a child process if need be, since an accelerator's convolutions
    round by about the tolerance.
    """
    if ms.get_context("device_target") == "CPU":
        _write_and_check(config, weights, folder)
        return
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=framework.import_in_child_process) as child:
        child.submit(ms.set_device, "CPU").result()
        child.submit(_write_and_check, config, weights, folder).result()


def _write_and_check(config: Config, weights: Arrays, folder: Path) -> None:
    """Write each file, and compare its outputs for two images of noise with the network's."""
    height = config.height or config.eval_image_size
    width = config.width or config.eval_image_size
    images = np.random.default_rng(0).standard_normal((2, 3, height, width), dtype=np.float32)
    expected = networks.build_for_inference(config, weights)(Tensor(images)).asnumpy()
    tolerance = _TOLERANCE_WITH_A8 if config.has_a8 else _TOLERANCE
    for file_format, write_and_run in (
        ("MINDIR", _write_and_run_mindir),
        ("ONNX", _write_and_run_onnx),
    ):
        network = networks.build_for_export(config, weights)  # an instance exports only once
        file_name = config.model + SUFFIXES[file_format]
        # MindSpore refuses paths with spaces, and makes its files readable by their owner alone.
        with scratch_folder() as scratch, silence_output():
            scratch_file = Path(scratch, file_name)
            outputs = write_and_run(network, images, scratch_file)
            shutil.copyfile(scratch_file, folder / file_name)
        exports.check_outputs(f"the {file_format} file", outputs, expected, tolerance)


def _write_and_run_mindir(network: nn.Cell, images: NDArray[Any], path: Path) -> NDArray[Any]:
    """Export for any batch size, and return the file's logits for `images`."""
    any_batch = Tensor(shape=(None, *images.shape[1:]), dtype=ms.float32)
    ms.export(network, any_batch, file_name=str(path), file_format="MINDIR")
    loaded = nn.GraphCell(ms.load(str(path)))
    return np.asarray(loaded(Tensor(images)).asnumpy())


def _write_and_run_onnx(network: nn.Cell, images: NDArray[Any], path: Path) -> NDArray[Any]:
    """Export for any batch size, and return the file's logits for `images`."""
    import onnxruntime

    ms.onnx.export(
        network,
        Tensor(images[:1]),
        file_name=str(path),
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
    )
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.asarray(session.run(None, {"images": images})[0])
