"""The weights that --checkpoint or --pre-trained name."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mindspore as ms

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.logging import quiet
from common.metrics import weights_sha256
from common.run.weights import manifest_of
from mindspore_slb import APP, slb
from mindspore_slb.config import ARCHITECTURES, FLOAT, NETWORK, PREPROCESSING, Config
from mindspore_slb.dataloading import transforms
from mindspore_slb.deploy import packing
from mindspore_slb.modeling.quant_types import Arrays

OPTIMIZER = "optimizer."  # the start of the names of its state in a checkpoint
COUNTERS = ("epoch_num", "step_num")


@dataclass(frozen=True)
class Weights:
    path: Path
    arrays: Arrays  # all that the file holds
    manifest: dict[str, Any] = field(default_factory=dict)  # empty for a lone .ckpt file

    @property
    def is_packed(self) -> bool:
        return "bits" in self.manifest

    @property
    def weights(self) -> Arrays:
        """What inference needs."""
        return {
            name: values
            for name, values in self.arrays.items()
            if not (slb.is_search_state(name) or name.startswith(OPTIMIZER) or name in COUNTERS)
        }

    @property
    def outputs(self) -> int:
        return len(self.arrays["end_point.bias"])

    @property
    def sha256(self) -> str:
        return weights_sha256(self.weights)


def describe(config: Config, classes: list[str], weights: Arrays) -> dict[str, Any]:
    """Return the manifest's keys that make saved weights usable alone."""
    manifest = manifest_of(APP, config, NETWORK, PREPROCESSING)
    manifest["preprocessing"] |= transforms.STATISTICS[config.transforms]
    return manifest | {"weights_sha256": weights_sha256(weights), "classes": classes}


def read_ckpt(path: Path) -> Arrays:
    try:
        with quiet():
            arrays = {name: p.asnumpy() for name, p in ms.load_checkpoint(str(path)).items()}
    except (AttributeError, RuntimeError, ValueError) as error:
        raise UsageError(f"{path} is neither a .ckpt file nor a packed one.") from error
    if not {"conv1.weight", "blocks.0.conv1.weight", "end_point.bias"} <= arrays.keys():
        raise UsageError(
            f"{path} is not a checkpoint of this app. Train here, or give one that is."
        )
    return arrays


def from_stored(stored: Checkpoint) -> Weights:
    if stored.manifest["kind"] == "export":
        path = stored.file(packing.SUFFIX)
        return Weights(path, *packing.read(path))
    return Weights(stored.file(".ckpt"), read_ckpt(stored.file(".ckpt")), stored.manifest)


def load(config: Config, warn: Callable[[str], None]) -> Weights:
    place = config.checkpoint or config.pre_trained
    assert place, "the arguments name weights for every command that needs them"
    if stored := checkpoints.find(place.resolve() if place.is_symlink() else place, APP, warn):
        return from_stored(stored)
    if not place.is_file():
        raise UsageError(f"{place} holds no checkpoint. Check the path.")
    if place.suffix.lower() == ".ckpt":
        return Weights(place, read_ckpt(place))
    return Weights(place, *packing.read(place))


def _network_of(arrays: Arrays) -> dict[str, str]:
    blocks = len({name.split(".")[1] for name in arrays if name.startswith("blocks.")})
    names = {len(a.widths) * a.blocks_per_width: name for name, a in ARCHITECTURES.items()}
    quant_type = FLOAT
    if "conv1.scores" in arrays:
        quant_type = f"W{arrays['conv1.scores'].shape[-1].bit_length() - 1}"
        quant_type += "A8" * ("conv1.input_range.active" in arrays)
    return {"net_name": names.get(blocks, f"{blocks} blocks"), "quant_type": quant_type}


def adopt(config: Config, source: Weights) -> Config:
    """Take the source's network and preprocessing, where recipe and flags leave them open."""
    network = source.manifest.get("network") or _network_of(source.arrays)
    stored = network | source.manifest.get("preprocessing", {})
    if config.transforms == "auto":
        config = replace(config, given=config.given - {"transforms"})
    config = settings.inherit(config, stored, (*NETWORK, *PREPROCESSING))
    for name, value in network.items():
        if getattr(config, name) != value:
            raise UsageError(
                f"{source.path} holds a {value} network, not {getattr(config, name)}; SLB cannot "
                f"convert one. Pass {settings.flag(name)} {value}, or give other weights."
            )
    return config


def for_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, Weights]:
    source = load(config, warn)
    return adopt(config, source), replace(source, arrays=source.weights)


def require_transforms(config: Config, source: Weights) -> None:
    if config.transforms == "auto":
        raise UsageError(
            f"{source.path} is away from its manifest, which has the preprocessing. "
            "Give its folder, or the --recipe that trained it."
        )
