"""An exported network in onnxruntime."""

from pathlib import Path

from tensorflow_vnet.imaging.predictor import Forward

FILE = "model.onnx"


def load(file: Path) -> Forward:
    """Return a function from a batch of volumes to logits, which runs an ONNX file on the CPU."""
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"volumes": batch})[0]
