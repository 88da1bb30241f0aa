"""Fetching and reading the hub's weights without a training framework."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.errors import UsageError
from common.images.tuning import weight_names

# NumPy's type for the bytes of each kind of float in a safetensors file.
_FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_CAUSE_LENGTH = 300


def read_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    """Return a ResNet's floating-point tensors, without the prefixes that wrappers add."""
    from safetensors import SafetensorError, deserialize

    try:
        tensors = deserialize(path.read_bytes())
    except SafetensorError as error:
        raise UsageError(f"{path} is not a safetensors file ({error}). Give another.") from error
    arrays = {}
    for key, tensor in tensors:
        if dtype := _FLOAT_TYPES.get(tensor["dtype"]):
            values = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
            if tensor["dtype"] == "BF16":  # NumPy lacks it; it is the upper half of a float32
                values = (values.astype(np.uint32) << 16).view(np.float32)
            arrays[key] = values
    # Prefixes such as `module.` are found by where the first convolution's name begins.
    return weight_names.unwrap(arrays, weight_names.RESNET_STEM)


@watchdog.suspend_timeout()
def fetch_pretrained(name: str) -> Path:
    """Return a local safetensors file, or download that of a model on the Hugging Face hub."""
    local = Path(name).expanduser()
    if local.is_file():
        return local
    looks_like_path = name.count("/") != 1 or name.startswith(".") or "safetensors" in name
    if local.exists() or looks_like_path:
        raise UsageError(
            f"--pretrained {name} is neither a safetensors file nor a name on the "
            "Hugging Face hub, such as timm/resnet50.a1_in1k."
        )
    import huggingface_hub as hub

    hub.logging.set_verbosity_error()
    try:
        cached = hub.try_to_load_from_cache(name, "model.safetensors")
        if not isinstance(cached, str):
            print(f"Downloading {name} from {hub.constants.ENDPOINT}", file=sys.stderr)
            cached = hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:  # the client's errors share no base class
        cause = error.__cause__ or error
        remedy = "Check the network, a proxy and HF_ENDPOINT"
        if hub.constants.HF_HUB_OFFLINE:
            remedy = "HF_HUB_OFFLINE is set, so run fetch with these flags where there is a network"
        elif isinstance(error, hub.errors.GatedRepoError):
            cause = error
            remedy = "Accept its terms on the hub, and set HF_TOKEN"
        elif isinstance(
            error, hub.errors.RepositoryNotFoundError | hub.errors.RemoteEntryNotFoundError
        ):
            cause = error
            remedy = "Check the name, and that the model has a model.safetensors"
        cause_text = " ".join(f"{type(cause).__name__}: {cause}".split())[:_MAX_CAUSE_LENGTH]
        url = f"{hub.constants.ENDPOINT}/{name}/resolve/main/model.safetensors"
        raise UsageError(
            f"cannot download {name} ({cause_text}). {remedy}. Or save {url} and give its path."
        ) from error
    return Path(cached)
