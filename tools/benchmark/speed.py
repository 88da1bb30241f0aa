"""Comparisons of a training step's time and memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tools.benchmark import sides
from tools.benchmark.sides import EPL, FIXRES, PADDLE, VNET
from tools.benchmark.turns import Result, Side, ratio, time_steps


def _speeds(work: str, own: Mapping[str, Side], peers: Mapping[str, Side], **counts: int) -> Result:
    timed = time_steps({**peers, **own}, **counts)
    rows = [
        {"work": f"`{app}`, {work}", "peer": peer, "measure": "speed"}
        | ratio(timed[peer].seconds, timed[app].seconds)
        for app in own
        for peer in peers
    ]
    return Result(rows, {**own, **peers}, {name: t._asdict() for name, t in timed.items()})


def resnet50(photos: Path) -> Result:
    own = {
        PADDLE: sides.resnet50(PADDLE, photos),
        EPL: sides.resnet50(EPL, photos),
        FIXRES: sides.resnet50(FIXRES, photos, "--precision float32"),
        # It starts last, since ranks that are frozen for 30 seconds give each other up.
        f"{PADDLE} --nproc 2": sides.resnet50(PADDLE, photos, "--nproc 2", batch=8),
    }
    peers = {"timm": sides.peer("timm_resnet", "steps", photos)}
    return _speeds("ResNet-50", own, peers, warm_up=3, turns=7, steps=2)


def resnet50_bfloat16(photos: Path) -> Result:
    """Paddle trains in float32 alone on a CPU."""
    own = {
        FIXRES: sides.resnet50(FIXRES, photos, "--precision bfloat16"),
        EPL: sides.resnet50(EPL, photos, "--amp-level o1 --amp-dtype bfloat16"),
    }
    peers = {"timm": sides.peer("timm_resnet", "steps", photos, "--bfloat16")}
    return _speeds("ResNet-50 in bfloat16", own, peers, warm_up=3, turns=7, steps=2)


def vnet(task: Path) -> Result:
    own = {VNET: sides.ours(VNET, task, "--recipe published --log-every 1")}
    peers = {"the same in PyTorch": sides.peer("torch_vnet", task)}
    return _speeds("NVIDIA's V-Net", own, peers, warm_up=5, turns=7, steps=15)


def gc(photos: Path) -> Result:
    both = {name: sides.resnet50(EPL, photos, f"--{name}", batch=32) for name in ("nogc", "gc")}
    timed = time_steps(both, warm_up=2, turns=7, steps=1)
    row: dict[str, Any] = {"work": f"`{EPL}`, ResNet-50 with `--gc`", "peer": "without it"}
    rows = [
        row | {"measure": "time"} | ratio(timed["gc"].seconds, timed["nogc"].seconds),
        row | {"measure": "peak memory"} | ratio([timed["gc"].peak_mb], [timed["nogc"].peak_mb]),
    ]
    return Result(rows, both, {name: own._asdict() for name, own in timed.items()})
