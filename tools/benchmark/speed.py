"""Comparisons of a training step's time and memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tools.benchmark.commands import (
    EPL,
    FIXRES,
    PADDLE,
    VNET,
    build_peer,
    build_resnet50,
    build_training,
)
from tools.benchmark.programs import Command
from tools.benchmark.result import Result
from tools.benchmark.turns import Timing, summarise_ratios, time_steps

_TURNS = 7


def _to_json(timings: Mapping[str, Timing]) -> dict[str, Any]:
    return {name: timing._asdict() for name, timing in timings.items()}


def _compare_speeds(
    work: str,
    apps: Mapping[str, Command],
    peers: Mapping[str, Command],
    *,
    warm_up_steps: int,
    steps_per_turn: int,
) -> Result:
    """Time the apps and the peers, and give each pair a row: how many times as fast the app is.

    `work` names what they train, for the table. The programs take turns of `steps_per_turn` steps,
    each while the others are frozen.
    """
    timings = time_steps({**peers, **apps}, warm_up_steps, _TURNS, steps_per_turn)
    rows = []
    for app in apps:
        for peer in peers:
            row = {"work": f"`{app}`, {work}", "peer": peer, "measure": "speed"}
            rows.append(row | summarise_ratios(timings[peer].seconds, timings[app].seconds))
    return Result(rows, {**apps, **peers}, _to_json(timings))


def compare_resnet50(images: Path) -> Result:
    """Compare the classifiers with timm, in float32."""
    apps = {
        PADDLE: build_resnet50(PADDLE, images),
        EPL: build_resnet50(EPL, images),
        FIXRES: build_resnet50(FIXRES, images, "--precision float32"),
        # It starts last, since ranks that are frozen for 30 seconds give each other up.
        f"{PADDLE} --nproc 2": build_resnet50(PADDLE, images, "--nproc 2", batch_size=8),
    }
    peers = {"timm": build_peer("timm_resnet", "steps", images)}
    return _compare_speeds("ResNet-50", apps, peers, warm_up_steps=3, steps_per_turn=2)


def compare_resnet50_bfloat16(images: Path) -> Result:
    """Compare the classifiers with timm, in bfloat16. Paddle has only float32 on a CPU."""
    apps = {
        FIXRES: build_resnet50(FIXRES, images, "--precision bfloat16"),
        EPL: build_resnet50(EPL, images, "--amp-level o1 --amp-dtype bfloat16"),
    }
    peers = {"timm": build_peer("timm_resnet", "steps", images, "--bfloat16")}
    return _compare_speeds("ResNet-50 in bfloat16", apps, peers, warm_up_steps=3, steps_per_turn=2)


def compare_vnet(task: Path) -> Result:
    """Compare V-Net with the same network in PyTorch, on a task of the Decathlon."""
    apps = {VNET: build_training(VNET, task, "--recipe published --log-every 1")}
    peers = {"the same in PyTorch": build_peer("torch_vnet", task)}
    return _compare_speeds("NVIDIA's V-Net", apps, peers, warm_up_steps=5, steps_per_turn=15)


def compare_gradient_checkpointing(images: Path) -> Result:
    """Compare the time and the memory of EPL's steps with `--gc` and without."""
    commands = {
        "nogc": build_resnet50(EPL, images, "--nogc", batch_size=32),
        "gc": build_resnet50(EPL, images, "--gc", batch_size=32),
    }
    timings = time_steps(commands, warm_up_steps=2, turns=_TURNS, steps_per_turn=1)
    time_ratios = summarise_ratios(timings["gc"].seconds, timings["nogc"].seconds)
    memory_ratios = summarise_ratios([timings["gc"].peak_mb], [timings["nogc"].peak_mb])
    row = {"work": f"`{EPL}`, ResNet-50 with `--gc`", "peer": "without it"}
    rows = [
        row | {"measure": "time"} | time_ratios,
        row | {"measure": "peak memory"} | memory_ratios,
    ]
    return Result(rows, commands, _to_json(timings))
