"""This app's own keys in a manifest and in a summary, as `read_part` of either returns them.

The *search* is the training that chooses a level for each low-bit weight.
"""

from dataclasses import asdict, dataclass
from typing import Any

Ranges = dict[str, list[float]]  # the lowest and the highest value of each activation, by layer
Top1 = float | None  # None if there was no such network, or it was not scored


@dataclass(frozen=True)
class CheckpointPart:
    """What a checkpoint's manifest adds, so that the run can resume."""

    first_epoch: int  # that takes gradient steps
    teacher_sha256: str | None = None  # of the float weights that the search started from


@dataclass(frozen=True)
class ExportPart:
    """What an export's manifest adds, and its packed file's header."""

    activation_ranges: Ranges | None = None  # with which the integer ONNX file was built
    reading: dict[str, Any] | None = None  # the settings with which its run decoded the images


@dataclass(frozen=True)
class Sizes:
    """The bytes of a packed file and of its convolutions' weights, and those in float32."""

    packed_file: int
    float_network: int
    packed_convolutions: int
    float_convolutions: int


@dataclass(frozen=True)
class OtherTop1:
    """The validation top-1 of the networks to compare a training's result with."""

    float: Top1 = None  # the float network that the search started from
    rounded: Top1 = None  # that network with each weight at its nearest level
    fitted: Top1 = None  # its levels as fitted layer by layer, before the search
    integer_file: Top1 = None  # the final weights with 8-bit activations


@dataclass(frozen=True)
class SummaryPart:
    """What the summary of a finished training adds."""

    scored_from: str  # the name of the packed file
    bytes: Sizes
    top1_of: OtherTop1 | None = None  # None without a validation split


def to_entries(part: Any) -> dict[str, Any]:
    """Return one of these dataclasses as the keys to store. A field that is None gets no key."""

    def drop_none(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if value is not None}

    return asdict(part, dict_factory=drop_none)
