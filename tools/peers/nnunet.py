"""nnU-Net's 3d_fullres on fold 0 of a Decathlon task, with its schedule fitted to a time.

    python -m tools.peers.nnunet TASK WORK_FOLDER SECONDS [BATCH_SIZE]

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

DATASET = "4"


def _prepare(task: Path, work: Path) -> None:
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(work / name)
    os.environ["nnUNet_n_proc_DA"] = "1"  # the cores are needed for the network
    for tool, *flags in (
        ("convert_MSD_dataset", "-i", str(task), "-overwrite_id", DATASET, "-np", "2"),
        ("plan_and_preprocess", "-d", DATASET, "-c", "3d_fullres", "-np", "2", "-npfp", "2"),
    ):
        subprocess.run([Path(sys.executable).with_name(f"nnUNetv2_{tool}"), *flags], check=True)


def _set_batch_size(work: Path, batch_size: int) -> None:
    (file,) = work.glob("preprocessed/*/nnUNetPlans.json")
    plans = json.loads(file.read_bytes())
    plans["configurations"]["3d_fullres"]["batch_size"] = batch_size
    file.write_text(json.dumps(plans), encoding="utf-8")


def _train(trainer: Any, seconds: float) -> int:
    trainer.on_train_start()
    trainer.network.train()
    steps, started = 0, time.perf_counter()
    while (progress := (time.perf_counter() - started) / seconds) < 1:
        trainer.lr_scheduler.step(progress * trainer.num_epochs)
        loss = trainer.train_step(next(trainer.dataloader_train))["loss"]
        steps += 1
        print(f"step {steps} loss {loss:.3f}", flush=True)
    trainer.on_train_end()
    return steps


def main(task: Path, work: Path, seconds: float, batch_size: int | None = None) -> None:
    _prepare(task, work)
    if batch_size:
        _set_batch_size(work, batch_size)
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
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), *map(int, sys.argv[4:]))
