"""FixRes's keys in manifest.json and summary.json, beside those that every app stores."""

from dataclasses import dataclass, field

# For each test size, as text: its "top1" and, after fine-tuning, the "top1_before" that.
Sweep = dict[str, dict[str, float]]


@dataclass(frozen=True)
class StoredNetwork:
    model: str | None = None
    multi_label: bool | None = None  # None where an earlier release did not store it


@dataclass(frozen=True)
class StoredInput:
    image_size: int | None = None


@dataclass(frozen=True)
class WeightsPart:
    """What a checkpoint's or an export's manifest says about the network and its input."""

    network: StoredNetwork = StoredNetwork()
    preprocessing: StoredInput = StoredInput()


@dataclass(frozen=True)
class BackbonePart:
    """Which training images the backbone has not learnt, so that a warm start can judge on them."""

    set_aside: list[str] = field(default_factory=list)  # digests of the calibration split's files
    never_fine_tuned: bool = False  # then it has learnt none of them


@dataclass(frozen=True)
class CheckpointPart:
    """What only a checkpoint's manifest has."""

    trained_at: int | None = None  # in fine-tuning, the image size of the weights it began with
    precision: str | None = None  # that the training computed in; never auto
    plan: list[str] = field(default_factory=list)  # its decisions and their reasons, as sentences


@dataclass(frozen=True)
class SummaryPart:
    sizes: Sweep = field(default_factory=dict)
    plan: list[str] = field(default_factory=list)  # its decisions and their reasons, as sentences
