"""How to feed an export's ONNX file. Its manifest stores this as `inference`."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common.images.transform import Transform

INT8_SUFFIX = ".int8.onnx"
# The outputs that a file may have after its first, which is the logits.
PROBABILITIES = "probabilities"  # [images, classes], calibrated
UNKNOWN = "unknown"  # [images]
HEAT_MAP = "heat_map"  # [images, classes, rows, columns]
# For 8-bit weights, on which the fast kernels of a CPU without VNNI overflow.
FULL_RANGE_OPTIONS = {"session.x64quantprecision": "1"}


@dataclass(frozen=True)
class Inference(Transform):
    """The test transform, and the form in which the file takes its result."""

    file: str = "model.onnx"
    input: str = "images"
    channel_order: str = "RGB"
    channels: int = 3  # any beyond the three colours are zeros
    layout: str = "NCHW"
    session_options: dict[str, str] = field(default_factory=dict)

    def tensor(self, image: Image.Image) -> NDArray[np.float32]:
        """Return one row of the input, from an upright RGB image."""
        # `view` gives the resized and cropped pixels, [height, width, 3], from 0 to 255.
        pixels = (self.view(image) - np.array(self.mean)) / np.array(self.std)
        padded = np.pad(pixels.astype(np.float32), [(0, 0), (0, 0), (0, self.channels - 3)])
        return padded.transpose(2, 0, 1) if self.layout == "NCHW" else padded


def to_manifest(transform: Transform, **form: Any) -> dict[str, Any]:
    """Return the manifest's `inference` entry. `form` sets the fields that `Inference` adds."""
    return {"inference": asdict(Inference(**asdict(transform), **form))}
