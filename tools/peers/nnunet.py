"""nnU-Net's 3d_fullres on fold 0 of a Decathlon task, with its schedule fitted to a time.

    python -m tools.peers.nnunet TASK WORK_FOLDER SECONDS

The time is for training steps alone: planning, preprocessing and scoring come on top of it.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from common import machine

DATASET = "4"
BATCH_SIZE = 2  # with its plan's 9, a CPU takes too few steps to learn


def _prepare(task: Path, work: Path) -> None:
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(work / name)
    os.environ["nnUNet_n_proc_DA"] = "1"  # the cores are needed for the network
    for tool, *flags in (
        ("convert_MSD_dataset", "-i", str(task), "-overwrite_id", DATASET, "-np", "2"),
        ("plan_and_preprocess", "-d", DATASET, "-c", "3d_fullres", "-np", "2", "-npfp", "2"),
    ):
        subprocess.run([Path(sys.executable).with_name(f"nnUNetv2_{tool}"), *flags], check=True)


def _set_batch_size(work: Path) -> None:
    (file,) = work.glob("preprocessed/*/nnUNetPlans.json")
    plans = json.loads(file.read_bytes())
    plans["configurations"]["3d_fullres"]["batch_size"] = BATCH_SIZE
    file.write_text(json.dumps(plans), encoding="utf-8")


def _in_bfloat16(network: Any) -> None:
    """nnU-Net mixes precisions only on a GPU. Its loss stays in float32."""
    forward = network.to(memory_format=torch.channels_last_3d).forward

    def mixed(volumes: torch.Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            logits = forward(volumes.contiguous(memory_format=torch.channels_last_3d))
        return [own.float() for own in logits] if isinstance(logits, list) else logits.float()

    network.forward = mixed


def _train(trainer: Any, seconds: float) -> int:
    trainer.on_train_start()
    if machine.cpu_has("avx512_bf16"):
        _in_bfloat16(trainer.network)
    trainer.network.train()
    steps, started = 0, time.perf_counter()
    while (progress := (time.perf_counter() - started) / seconds) < 1:
        trainer.lr_scheduler.step(progress * trainer.num_epochs)
        loss = trainer.train_step(next(trainer.dataloader_train))["loss"]
        steps += 1
        print(f"step {steps} loss {loss:.3f}", flush=True)
    trainer.on_train_end()
    return steps


def main(task: Path, work: Path, seconds: float) -> None:
    _prepare(task, work)
    _set_batch_size(work)
    from nnunetv2.run.run_training import get_trainer_from_args  # it reads those variables

    trainer = get_trainer_from_args(DATASET, "3d_fullres", 0, device=torch.device("cpu"))
    steps = _train(trainer, seconds)
    trainer.perform_actual_validation()
    scores = json.loads(Path(trainer.output_folder, "validation", "summary.json").read_bytes())
    result = {
        "steps": steps,
        "dice": [label["Dice"] for label in scores["mean"].values()],
        "cases": sorted(trainer.do_split()[1]),
    }
    print(f"result {json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
