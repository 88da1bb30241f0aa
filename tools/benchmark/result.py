"""What a comparison returns, to be stored in results/NAME.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tools.benchmark.programs import Command


class Result(NamedTuple):
    # The rows of the table in docs/results.md. Each names its "work", "peer" and "measure". It
    # then has either both "scores", or the "median", "lowest" and "highest" of a ratio. A ratio
    # "is_upper_bound" if the peer was stopped before it had reached our score.
    rows: list[dict[str, Any]]
    commands: Mapping[str, Command]  # by the program's name
    measured: Mapping[str, Any]  # the raw figures, by the program's name
