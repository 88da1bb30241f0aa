"""What this app stores in the manifest of a checkpoint or an export, to use the weights alone.

Each field of `Network` and `Preprocessing` is a setting of the same name.
"""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Network:
    """The settings that build the network. They must match the weights."""

    model: str
    resnet_version: str


@dataclass(frozen=True)
class Preprocessing:
    """The settings that prepare an image for the network. A flag may change them."""

    image_size: int
    crop_fraction: float
    whole_picture: bool


@dataclass(frozen=True)
class WeightsPart:
    network: Network
    preprocessing: Preprocessing


NETWORK_SETTINGS = tuple(field.name for field in fields(Network))
PREPROCESSING_SETTINGS = tuple(field.name for field in fields(Preprocessing))
