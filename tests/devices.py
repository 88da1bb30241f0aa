"""The device that `make test DEVICE=...` names, and stand-ins for the vendors' tools."""

import os
from pathlib import Path

from common.distributed import accelerators

DEVICE = os.environ.get("REPRISE_DEVICE", "cpu")
VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}


def cards():
    """The names by which single cards of DEVICE can be made visible."""
    if listed := os.environ.get(VISIBLE[DEVICE]):
        return listed.split(",")
    found = (
        accelerators.list_gpus() if DEVICE == "cuda" else list(Path("/dev").glob("davinci[0-9]*"))
    )
    return [str(number) for number in range(len(found))]


def stand_in(folder, name, script):
    """Write a program, and return a PATH on which it comes first."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def nvidia_smi(folder, driver, *capabilities):
    listing = "".join(f"GPU {n}: Card {c} (UUID: GPU-{n})\n" for n, c in enumerate(capabilities))
    rows = "".join(f"{driver}, {capability}\n" for capability in capabilities)
    script = f"if [[ $1 == -L ]]; then printf '{listing}'; else printf '{rows}'; fi"
    return stand_in(folder, "nvidia-smi", script)
