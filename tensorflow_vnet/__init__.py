"""V-Net on TensorFlow: segment 3-D medical images."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import common  # noqa: F401  (it turns off the libraries' telemetry before they are imported)

APP = "tensorflow_vnet"
FOLDER = Path(__file__).resolve().parent
PACKAGES = ("tensorflow", "horovod", "numpy", "nibabel")

if TYPE_CHECKING:
    from tensorflow_vnet.deploy.segmenter import Segmenter as Segmenter
else:

    def __getattr__(name: str) -> Any:
        """Import `Segmenter` on first use, so that --help does not wait for its libraries."""
        if name != "Segmenter":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from tensorflow_vnet.deploy.segmenter import Segmenter
        except ModuleNotFoundError as error:
            error.add_note('Segmenter needs: pip install "reprise[segment]"')
            raise
        return Segmenter
