"""Reading the hub's weights without a training framework."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError


def read_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    """Return a file's floating-point tensors, without the `module.` of data parallelism."""
    from safetensors import SafetensorError, deserialize

    try:
        tensors = deserialize(path.read_bytes())
    except SafetensorError as error:
        raise UsageError(f"{path} is not a safetensors file ({error}). Give another.") from error
    arrays = {}
    for key, tensor in tensors:
        if dtype := {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}.get(tensor["dtype"]):
            values = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
            if tensor["dtype"] == "BF16":  # NumPy lacks it; it is the upper half of a float32
                values = (values.astype(np.uint32) << 16).view(np.float32)
            arrays[key.removeprefix("module.")] = values
    return arrays
