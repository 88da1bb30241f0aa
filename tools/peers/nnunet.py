"""nnU-Net's 3d_fullres on fold 0 of a Decathlon task, with its schedule fitted to a limit.

    python -m tools.peers.nnunet TASK WORK_FOLDER (SECONDS | --steps STEPS) [--no-validation]

A time is for training steps alone: planning, preprocessing and scoring come on top of it.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from common import machine

DATASET_ID = "4"  # nnU-Net numbers its data sets; the Decathlon's hippocampus has this one
BATCH_SIZE = 2  # with its plan's 9, a CPU takes too few steps to learn


def run_tool(name: str, *flags: str) -> None:
    """Run one of nnU-Net's commands, from this Python's environment."""
    subprocess.run([Path(sys.executable).with_name(f"nnUNetv2_{name}"), *flags], check=True)


def use_work_folder(work: Path) -> None:
    """Point nnU-Net's variables at the work folder."""
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(work / name)
    os.environ["nnUNet_n_proc_DA"] = "1"  # the cores are needed for the network


def _prepare(task: Path, work: Path) -> None:
    """Convert, plan and preprocess the task in the work folder."""
    use_work_folder(work)
    # -np and -npfp are numbers of processes.
    run_tool("convert_MSD_dataset", "-i", str(task), "-overwrite_id", DATASET_ID, "-np", "2")
    run_tool("plan_and_preprocess", "-d", DATASET_ID, "-c", "3d_fullres", "-np", "2", "-npfp", "2")


def _set_batch_size(work: Path) -> None:
    (file,) = work.glob("preprocessed/*/nnUNetPlans.json")
    plans = json.loads(file.read_bytes())
    plans["configurations"]["3d_fullres"]["batch_size"] = BATCH_SIZE
    file.write_text(json.dumps(plans), encoding="utf-8")


def _switch_to_bfloat16(network: Any, layout: Any) -> None:
    """Make the network compute in bfloat16, as nnU-Net does not on a CPU. Logits stay float32."""
    forward = network.to(memory_format=layout).forward

    def forward_in_bfloat16(volumes: torch.Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            logits = forward(volumes.contiguous(memory_format=layout))
        if isinstance(logits, list):  # deep supervision has logits at several resolutions
            return [level.float() for level in logits]
        return logits.float()

    network.forward = forward_in_bfloat16


def train(
    trainer: Any, seconds: float, layout: Any = torch.channels_last_3d, most_steps: float = math.inf
) -> int:
    """Train up to either limit, with the whole schedule spread over that. Return the steps taken.

    `layout` is the memory format for bfloat16.
    """
    trainer.on_train_start()
    if machine.cpu_has("avx512_bf16"):
        _switch_to_bfloat16(trainer.network, layout)
    trainer.network.train()
    steps = 0
    started = time.perf_counter()
    while True:
        progress = max((time.perf_counter() - started) / seconds, steps / most_steps)
        if progress >= 1:
            break
        # The schedule counts in epochs, so it gets the one that matches the progress.
        trainer.lr_scheduler.step(progress * trainer.num_epochs)
        loss = trainer.train_step(next(trainer.dataloader_train))["loss"]
        steps += 1
        print(f"step {steps} loss {loss:.3f}", flush=True)
    trainer.on_train_end()
    return steps


def main(task: Path, work: Path, seconds: float, most_steps: float, *, validate: bool) -> None:
    """Train, and print the steps, the validation cases and, with `validate`, each label's Dice."""
    _prepare(task, work)
    _set_batch_size(work)
    from nnunetv2.run.run_training import get_trainer_from_args  # after the variables are set

    trainer = get_trainer_from_args(DATASET_ID, "3d_fullres", fold=0, device=torch.device("cpu"))
    steps = train(trainer, seconds, most_steps=most_steps)
    _, validation_cases = trainer.do_split()
    result = {"steps": steps, "cases": sorted(validation_cases)}
    if validate:
        trainer.perform_actual_validation()
        scores = json.loads(Path(trainer.output_folder, "validation", "summary.json").read_bytes())
        result["dice"] = [label["Dice"] for label in scores["mean"].values()]
    print(f"result {json.dumps(result)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("work", type=Path)
    limit = parser.add_mutually_exclusive_group(required=True)
    limit.add_argument("seconds", type=float, nargs="?", default=math.inf)
    limit.add_argument("--steps", dest="most_steps", type=int, default=math.inf)
    parser.add_argument("--no-validation", dest="validate", action="store_false")
    main(**vars(parser.parse_args()))
