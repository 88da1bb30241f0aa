"""Timing programs in turns: each runs a few steps while the others are frozen.

So a change in the machine's speed meets them all, and ratios within one turn are fair.
"""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from common.errors import show
from tools.benchmark.programs import Command, Program


class Timing(NamedTuple):
    seconds: list[float]  # of a step, in each turn
    peak_mb: float


def time_steps(
    commands: Mapping[str, Command], warm_up_steps: int, turns: int, steps_per_turn: int
) -> dict[str, Timing]:
    """Start and warm up the commands in their order, and then time them in turns."""
    programs = {}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        for name, command in commands.items():
            programs[name] = stack.enter_context(closing(Program(command)))
            programs[name].take_turn(warm_up_steps)
        for turn in range(1, turns + 1):
            for name, program in programs.items():
                seconds[name].append(round(program.take_turn(steps_per_turn), 4))
            latest = [f"{name} {seconds[name][-1]:.2f} s" for name in programs]
            show(f"Turn {turn}: {', '.join(latest)}")
        return {
            name: Timing(seconds[name], round(programs[name].read_peak_mb())) for name in programs
        }


def summarise_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, Any]:
    """Divide two programs' figures turn by turn, and return the ratios' median and range."""
    pairs = zip(numerators, denominators, strict=True)
    ratios = [round(numerator / denominator, 3) for numerator, denominator in pairs]
    return {"median": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}
