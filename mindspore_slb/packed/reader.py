"""What `Classifier` needs of a packed file. It finds this module by an entry point."""

from pathlib import Path

from common.manifests import Manifest
from mindspore_slb.packed import slb_file


def read_manifest(path: Path) -> Manifest:
    return slb_file.read_header(path)


def to_onnx(path: Path) -> bytes:
    """Return the packed file's network as a serialised ONNX model in float32."""
    from mindspore_slb.packed.slb_graph import FloatGraph  # onnx is slow to import

    weights, _ = slb_file.read(path)
    return bytes(FloatGraph(weights).build().SerializeToString())
