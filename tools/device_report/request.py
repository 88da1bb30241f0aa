"""What a report is asked to try."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Request(NamedTuple):
    app: Path  # its folder
    device: str  # "cuda", "npu" or "cpu"
    data: Path | None = None  # None for generated data
    commit: str | None = None  # of a copy that is no git checkout
