"""nnU-Net's 2d on grey images with masks of 0 and 255, with its schedule fitted to a time.

The time is for training steps alone: planning, preprocessing and scoring come on top of it. Its
plan's batch and patch are made for a GPU, so both are given here.
"""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from tools.peers import nnunet

_SMALLEST_FEATURE_MAP = 4  # pixels, as in nnU-Net's planner
_IMAGE_SPACING = (999, 1, 1)  # which nnU-Net's reader gives every image

Pairs = dict[str, tuple[Path, Path]]  # an image and its mask, by the case's name


def _read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path, help="PNG files under the images' names")
    parser.add_argument("--held-out", required=True, help="a pattern of the names to score")
    parser.add_argument("--work", type=Path, default=Path("work"))
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--patch", type=int, required=True, help="its side, a power of two")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--window-step", type=float, default=0.5, help="as a share of the patch")
    return parser.parse_args()


def _list_pairs(images: Path, masks: Path) -> Pairs:
    """Return the images that have a mask."""
    pairs = {}
    for mask in sorted(masks.rglob("*.png")):
        name = str(mask.relative_to(masks).with_suffix(""))
        (image,) = images.glob(f"{name}.*")
        pairs[name] = (image, mask)
    return pairs


def _read_mask(path: Path) -> NDArray[np.bool_]:
    return np.asarray(np.asarray(Image.open(path).convert("L")) > 127)


def _prepare(pairs: Pairs, work: Path) -> None:
    """Write the training images in nnU-Net's layout, and plan and preprocess them."""
    task = work / "raw" / f"Dataset{nnunet.DATASET_ID:0>3}_Images"
    for folder in ("imagesTr", "labelsTr"):
        (task / folder).mkdir(parents=True)
    for number, (image, mask) in enumerate(pairs.values()):
        Image.open(image).convert("L").save(task / f"imagesTr/case{number}_0000.png")
        Image.fromarray(_read_mask(mask).astype(np.uint8)).save(task / f"labelsTr/case{number}.png")
    index = {
        "channel_names": {"0": "grey"},
        "labels": {"background": 0, "structure": 1},
        "numTraining": len(pairs),
        "file_ending": ".png",
    }
    (task / "dataset.json").write_text(json.dumps(index), encoding="utf-8")
    flags = ("-d", nnunet.DATASET_ID, "-c", "2d", "-np", "1", "-npfp", "1")
    nnunet.run_tool("plan_and_preprocess", *flags)


def _set_patch_and_batch(work: Path, patch: int, batch_size: int) -> None:
    """Change the plan, and drop the stages that nnU-Net's planner would not give such a patch."""
    (file,) = work.glob("preprocessed/*/nnUNetPlans.json")
    plans = json.loads(file.read_bytes())
    plan = plans["configurations"]["2d"]
    plan |= {"patch_size": [patch, patch], "batch_size": batch_size}
    network = plan["architecture"]["arch_kwargs"]
    stages = min(network["n_stages"], (patch // _SMALLEST_FEATURE_MAP).bit_length())
    network["n_stages"] = stages
    for key in ("features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage"):
        network[key] = network[key][:stages]
    network["n_conv_per_stage_decoder"] = network["n_conv_per_stage_decoder"][: stages - 1]
    file.write_text(json.dumps(plans), encoding="utf-8")


def _score(trainer: Any, pairs: Pairs, window_step: float) -> float:
    """Return the mean Dice of the images, without those in which both masks are empty."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    trainer.set_deep_supervision_enabled(enabled=False)
    predictor = nnUNetPredictor(
        window_step, use_mirroring=False, device=trainer.device, allow_tqdm=False
    )
    predictor.manual_initialization(
        trainer.network,
        trainer.plans_manager,
        trainer.configuration_manager,
        [trainer.network.state_dict()],
        trainer.dataset_json,
        type(trainer).__name__,
        inference_allowed_mirroring_axes=None,
    )
    scores = []
    for image, mask in pairs.values():
        pixels = np.asarray(Image.open(image).convert("L"), np.float32)[None, None]
        predicted = predictor.predict_single_npy_array(pixels, {"spacing": _IMAGE_SPACING})[0] > 0
        truth = _read_mask(mask)
        if sizes := predicted.sum() + truth.sum():
            scores.append(2 * (predicted & truth).sum() / sizes)
    return statistics.fmean(scores)


def main(flags: argparse.Namespace) -> None:
    """Train and score, and print the steps, the Dice and the scored cases."""
    pairs = _list_pairs(flags.images, flags.masks)
    held_out = {name: pair for name, pair in pairs.items() if re.search(flags.held_out, name)}
    nnunet.use_work_folder(flags.work)
    _prepare({name: pair for name, pair in pairs.items() if name not in held_out}, flags.work)
    _set_patch_and_batch(flags.work, flags.patch, flags.batch_size)
    from nnunetv2.run.run_training import get_trainer_from_args  # after the variables are set

    trainer = get_trainer_from_args(nnunet.DATASET_ID, "2d", "all", device=torch.device("cpu"))
    steps = nnunet.train(trainer, flags.seconds, torch.channels_last)
    dice = _score(trainer, held_out, flags.window_step)
    result = {"steps": steps, "dice": [dice], "cases": sorted(held_out)}
    print(f"result {json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main(_read_flags())
