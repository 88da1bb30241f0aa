"""An exported network in onnxruntime."""

from pathlib import Path

from tensorflow_vnet.imaging.predictor import Forward

FILE = "model.onnx"


def load(file: Path) -> Forward:
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"volumes": batch})[0]
