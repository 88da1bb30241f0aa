"""Weights that were read from a file, and the description that is stored beside them.

The *search* is the training that chooses a level for each low-bit weight.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.deploy import inference
from common.manifests import Manifest
from common.metrics import weights_sha256
from common.run.weights import start_manifest
from mindspore_slb import APP
from mindspore_slb.config import NETWORK, PREPROCESSING, Config
from mindspore_slb.deploy.records import ExportPart
from mindspore_slb.modeling import slb
from mindspore_slb.packed.structure import Arrays

OPTIMIZER_PREFIX = "optimizer."  # of the names of its state in a checkpoint
_COUNTERS = ("epoch_num", "step_num")  # which a .ckpt file holds like weights


@dataclass(frozen=True)
class SavedWeights:
    path: Path
    arrays: Arrays  # all that the file holds
    manifest: Manifest | None = None  # None for a lone .ckpt file
    is_packed: bool = False  # whether it is a .slb file, which has none of the search's state
    is_bn_folded: bool = False  # whether batch normalisation's own statistics are lost

    @property
    def inference_weights(self) -> Arrays:
        """The arrays without the state of the search and of the optimiser."""
        return {name: values for name, values in self.arrays.items() if not _is_for_training(name)}

    @property
    def sha256(self) -> str:
        return weights_sha256(self.inference_weights)

    @property
    def output_count(self) -> int:
        """The number of outputs of the classifier, whose layer is named `end_point`."""
        return len(self.arrays["end_point.bias"])

    @property
    def classes(self) -> list[str]:
        """The names of the outputs, or [] for weights that came without."""
        return self.manifest.classes if self.manifest else []

    @property
    def export_part(self) -> ExportPart:
        """The manifest's keys that only an export has. Each is None if it is not stored."""
        return self.manifest.read_part(ExportPart) if self.manifest else ExportPart()


def _is_for_training(name: str) -> bool:
    """Return whether the array of this name is needed only to go on training."""
    return slb.is_search_state(name) or name.startswith(OPTIMIZER_PREFIX) or name in _COUNTERS


def describe_weights(config: Config, classes: list[str], weights: Arrays) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    return {
        **start_manifest(APP, config, NETWORK, PREPROCESSING),
        **inference.to_manifest(config.test_transform, file=f"{config.model}.onnx"),
        "weights_sha256": weights_sha256(weights),
        "classes": classes,
    }
