"""V-Net's own keys in the manifest of a checkpoint or an export."""

from dataclasses import dataclass
from typing import Any

# For the digest of each case, the Dice of each foreground label, or None where there is no score.
DiceByCase = dict[str, list[float | None]]


@dataclass(frozen=True)
class Preprocessing:
    """The keys of the manifest's `preprocessing` that are read by name, and not as settings."""

    modalities: list[str]  # the name of each input channel
    ct_window: tuple[float, float] | None = None
    # The indices of the labels that keep only their largest connected component, where 0 is the
    # whole foreground. A training on patches finds them after its last epoch.
    whole_labels: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Regions:
    """Labels that may overlap. The fields are those of `Labels`."""

    order: tuple[int, ...] = ()
    members: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class HeldOut:
    trained: list[str] | None = None  # digests of the training scans, in release 0.1 only


@dataclass(frozen=True)
class ParentRecord:
    """What a warm start keeps of the network that it began from, which is not read again."""

    weights_sha256: str
    training: DiceByCase  # on a sample of the training cases
    held_out: DiceByCase
    added_outputs: tuple[int, ...] = ()  # those for new labels, if others were kept
    undone_for: str | None = None  # the loss for which the starting weights were put back


@dataclass(frozen=True)
class VNetManifest:
    preprocessing: Preprocessing
    loss: str
    label_values: tuple[int, ...]  # each label's value in a mask file
    regions: Regions = Regions()
    label_colours: dict[str, str] | None = None  # by value, if the masks were images in colour
    original: bool = False  # whether NVIDIA's program wrote the weights
    plan: dict[str, Any] | None = None
    trained_on: dict[str, Any] | None = None  # ranges of the training scans' spacing and intensity
    usual_labels: list[int] | None = None  # the indices of those that nearly all training scans had
    held_out: HeldOut | None = None
    parent: ParentRecord | None = None  # only in the checkpoints of a warm start
