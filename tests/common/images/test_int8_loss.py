"""export --int8 on a network that rounding to 8 bits ruins."""

import numpy as np
import pytest
from PIL import Image

from common import checkpoints
from common.deploy import inference, int8
from common.errors import RunError
from common.images.splits import Split
from common.images.transform import Transform
from common.run import exports

onnx = pytest.importorskip("onnx")


def write_network(folder, outlier):
    """Red against green. A third channel of `outlier` times the others takes up INT8's range."""
    kernel = np.diag(np.float32([1, 1, outlier])).reshape(3, 3, 1, 1)
    weights = {"kernel": kernel, "classifier": np.eye(3, 2, dtype=np.float32)}
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        network (float[N, 3, 8, 8] images) => (float[N, 2] logits) {
            maps = Conv(images, kernel)
            pooled = GlobalAveragePool(maps)
            features = Flatten(pooled)
            logits = Gemm(features, classifier)
        }""")
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")


def export_with_int8(tmp_path, outlier):
    labels = np.arange(20) % 2
    for number, label in enumerate(labels):
        colour = (50, 200, 100) if label else (200, 50, 100)
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{number}.png")
    images = Split(tmp_path, [f"{number}.png" for number in range(20)], labels)
    transform = Transform(8, "whole", 8, [0] * 3, [255] * 3)
    details = {"app": "toy", "classes": ["red", "green"], **inference.to_manifest(transform)}
    exports.save(tmp_path / "export", lambda folder: write_network(folder, outlier), details)
    int8.add_to_export(tmp_path / "export", images, images)


def test_an_accurate_file_is_kept(tmp_path):
    export_with_int8(tmp_path, outlier=1)
    assert (tmp_path / "export/model.int8.onnx").exists()


def test_a_ruined_file_is_not_kept_and_the_float_export_stays(tmp_path):
    with pytest.raises(RunError, match=r"0\.5000, against 1\.0000 in float"):
        export_with_int8(tmp_path, outlier=1e4)
    assert not list(tmp_path.rglob("*.int8.onnx"))
    assert "int8" not in checkpoints.verify(tmp_path / "export", "toy").manifest.stored
